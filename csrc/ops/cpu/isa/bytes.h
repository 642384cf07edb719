// Between bytes in memory and 16-bit lanes.
#pragma once

#include "ops/cpu/isa/convert.h"

namespace torchops::cpu {
namespace {

// As many elements as a Pair of floats has.
typedef int16_t Halves __attribute__((vector_size(kVectorBytes)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(kVectorBytes)));
typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes / 2)));
constexpr int kHalves = kVectorBytes / 2;

TORCHOPS_INLINE Halves load_bytes(const void* address) {
  Bytes bytes;
  memcpy(&bytes, address, sizeof bytes);
#if defined(__AVX512F__)
  return as<Halves>(_mm512_maskz_cvtepu8_epi16(-1, as<__m256i>(bytes)));
#elif defined(__AVX2__)
  return as<Halves>(_mm256_cvtepu8_epi16(as<__m128i>(bytes)));
#elif defined(TORCHOPS_NEON)
  return as<Halves>(vmovl_u8(bytes));
#else
  return __builtin_convertvector(bytes, Halves);
#endif
}

TORCHOPS_INLINE Halves load_signed_bytes(const void* address) {
#if defined(__AVX512F__)
  return as<Halves>(_mm512_maskz_cvtepi8_epi16(-1, as<__m256i>(load_shorts(address))));
#elif defined(__AVX2__)
  return as<Halves>(_mm256_cvtepi8_epi16(as<__m128i>(load_shorts(address))));
#else
  return as<Halves>(as<UnsignedHalves>(load_bytes(address)) << 8) >> 8;
#endif
}

// Every lane is 0 to 255.
TORCHOPS_INLINE void store_bytes(void* address, Halves x) {
#if defined(__AVX512F__)
  const auto bytes = _mm512_maskz_cvtepi16_epi8(-1, as<__m512i>(x));
#elif defined(__AVX2__)
  const auto both = as<__m256i>(x);
  const auto bytes =
      _mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
#else
  const auto bytes = __builtin_convertvector(x, Bytes);
#endif
  memcpy(address, &bytes, sizeof bytes);
}

TORCHOPS_INLINE void store_bytes(char* address, Halves first, Halves second) {
#if defined(__AVX512F__)
  const auto mixed = _mm512_packus_epi16(as<__m512i>(first), as<__m512i>(second));
  const auto bytes =
      _mm512_maskz_permutexvar_epi64(-1, _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), mixed);
  memcpy(address, &bytes, sizeof bytes);
#elif defined(__AVX2__)
  const auto mixed = _mm256_packus_epi16(as<__m256i>(first), as<__m256i>(second));
  const auto bytes = _mm256_permute4x64_epi64(mixed, 0b11'01'10'00);
  memcpy(address, &bytes, sizeof bytes);
#else
  store_bytes(address, first);
  store_bytes(address + kHalves, second);
#endif
}

// No lane is negative.
TORCHOPS_INLINE int largest_lane(Halves x) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  const auto half = _mm256_max_epi16(_mm512_maskz_extracti64x4_epi64(-1, as<__m512i>(x), 0),
                                     _mm512_maskz_extracti64x4_epi64(-1, as<__m512i>(x), 1));
#else
  const auto half = as<__m256i>(x);
#endif
  const auto largest =
      _mm_max_epi16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~largest)) & 0xffff;
#elif defined(TORCHOPS_NEON)
  return vmaxvq_s16(x);
#else
  int largest = 0;
  for (int lane = 0; lane < kHalves; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
#endif
}

// Whether any of a comparison's lanes is true.
template <class Mask>
TORCHOPS_INLINE bool any_lane(Mask x) {
#if defined(__AVX512F__)
  return _mm512_movepi8_mask(as<__m512i>(x)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(as<__m256i>(x)) != 0;
#else
  uint64_t words[2];
  memcpy(words, &x, sizeof words);
  return (words[0] | words[1]) != 0;
#endif
}

// The largest of each lane's bytes among `kCount` bytes in memory, each with `set_bits` set.
template <int kCount>
TORCHOPS_INLINE auto largest_bytes(const char* address, uint8_t set_bits) {
  typedef uint8_t AllBytes __attribute__((vector_size(kVectorBytes)));
  AllBytes largest{};
#pragma GCC unroll 8
  for (int at = 0; at < kCount; at += kVectorBytes) {
    const auto bytes = as<AllBytes>(Words::load(address + at).raw) | set_bits;
    largest = bytes > largest ? bytes : largest;
  }
  return largest;
}

// The high half of each word: one of `even`, then one of `odd`, and so on.
TORCHOPS_INLINE Words high_halves_in_turn(Words even, Words odd) {
#if defined(__AVX512F__)
  const auto down = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return Words::of(as<Words::Raw>(_mm512_mask_shuffle_epi8(as<__m512i>(odd.raw), 0x3333333333333333,
                                                           as<__m512i>(even.raw), down)));
#elif defined(__AVX2__)
  return Words::of(
      as<Words::Raw>(_mm256_blend_epi16(as<__m256i>(even.raw >> 16), as<__m256i>(odd.raw), 0xaa)));
#else
  return Words::of(even.raw >> 16 | (odd.raw & 0xffff0000));
#endif
}

// The same for bits 8 to 15 of each word.
TORCHOPS_INLINE void store_second_bytes_in_turn(void* address, Words even, Words odd) {
#if defined(__AVX512F__)
  const auto twice = _mm512_set1_epi64(0x0d0d090905050101);
  const auto spread = _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(as<__m512i>(odd.raw), twice),
                                               0x5555555555555555, as<__m512i>(even.raw), twice);
  const auto bytes = _mm512_maskz_permutexvar_epi64(-1, _mm512_set4_epi64(6, 4, 2, 0), spread);
  memcpy(address, &bytes, sizeof(Bytes));
#else
  const Words both = Words::of((even.raw & 0xffff) | odd.raw << 16);
  store_bytes(address, as<Halves>(as<UnsignedHalves>(both.raw) >> 8));
#endif
}

// The high half, sign-extended.
TORCHOPS_INLINE Words signed_high(Words x) {
  typedef int32_t Signed __attribute__((vector_size(kVectorBytes)));
  return Words::of(as<Words::Raw>(as<Signed>(x.raw) >> 16));
}

// The even or the odd lanes, which are -128 to 127, widened and multiplied by 256.
template <int kParity>
TORCHOPS_INLINE Words times_256(Halves x) {
  [[maybe_unused]] const Words factors(256u << 16 * kParity);
#if defined(__AVX512F__)
  return Words::of(as<Words::Raw>(_mm512_madd_epi16(as<__m512i>(x), as<__m512i>(factors.raw))));
#elif defined(__AVX2__)
  return Words::of(as<Words::Raw>(_mm256_madd_epi16(as<__m256i>(x), as<__m256i>(factors.raw))));
#else
  return signed_high(Words::of(as<Words::Raw>(as<UnsignedHalves>(x) << 8) << 16 * !kParity));
#endif
}

}  // namespace
}  // namespace torchops::cpu
