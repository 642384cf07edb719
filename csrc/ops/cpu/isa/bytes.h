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
#if defined(__AVX2__) && !defined(__AVX512F__)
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
  __m128i parts[kVectorBytes / 16];
  memcpy(parts, &x, sizeof x);
  __m128i largest = parts[0];
#pragma GCC unroll 3
  for (int i = 1; i < kVectorBytes / 16; ++i) largest = _mm_max_epi16(largest, parts[i]);
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(~largest)) & 0xffff;
#elif defined(TORCHOPS_NEON)
  return vmaxvq_s16(x);
#else
  int largest = 0;
  for (int lane = 0; lane < kHalves; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
#endif
}

// Every lane is 0 or -1.
TORCHOPS_INLINE bool any_lane(Halves x) {
#if defined(__AVX512F__)
  return _mm512_movepi16_mask(as<__m512i>(x)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(as<__m256i>(x)) != 0;
#else
  return largest_lane(-x) != 0;
#endif
}

// The low halves of one, and the high halves of the other.
TORCHOPS_INLINE Words blend_halves(Words low, Words high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words::of(
      as<Words::Raw>(_mm256_blend_epi16(as<__m256i>(low.raw), as<__m256i>(high.raw), 0xaa)));
#else
  return Words::of((low.raw & 0xffff) | (high.raw & 0xffff0000));
#endif
}

// The high half, sign-extended.
TORCHOPS_INLINE Words signed_high(Words x) {
  typedef int32_t Signed __attribute__((vector_size(kVectorBytes)));
  return Words::of(as<Words::Raw>(as<Signed>(x.raw) >> 16));
}

}  // namespace
}  // namespace torchops::cpu
