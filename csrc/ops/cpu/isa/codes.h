// One block of each state, decoded to bfloat16 for the rule. See Note [Codes].
#pragma once

#include "ops/cpu/isa/bytes.h"
#include "ops/cpu/kernels.h"

namespace torchops::cpu {
namespace {

class DecodedBlock {
 public:
  TORCHOPS_INLINE char* address(Role role, int64_t index) {
    return reinterpret_cast<char*>(values_[role - kState0]) + (index & (kCodeBlock - 1)) * 2;
  }

  // `index` is that of the block's first element.
  template <Roles kRoles, bool kFine>
  TORCHOPS_INLINE void decode(const Span& span, int64_t index) {
    for_each_state<kRoles>(span, [&](int state, Codec codec) __attribute__((always_inline)) {
      const char* codes = span.data[kState0 + state] + index;
      const int scale = span.scales[state][index / kCodeBlock];
      if constexpr (kFine) return decode_fine(codes, scale, values_[state]);
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        values_[state][i] = codec.decode(load_bytes(codes + i * kHalves), scale);
      }
    });
  }

  template <Roles kRoles, bool kFine>
  TORCHOPS_INLINE void encode(const Span& span, int64_t index) const {
    for_each_state<kRoles>(span, [&](int state, Codec codec) __attribute__((always_inline)) {
      const Halves* values = values_[state];
      Halves largest{};
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        const auto rank = as<Halves>(Codec::rank(as<UnsignedHalves>(values[i])));
        largest = rank > largest ? rank : largest;
      }
      const int rank = largest_lane(largest);
      const int scale = kFine ? FineCodec::scale(rank) : codec.scale(rank);
      span.scales[state][index / kCodeBlock] = scale;
      char* codes = span.data[kState0 + state] + index;
      if constexpr (kFine) return encode_fine(values, scale, span.random, index, codes);
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; i += 2) {
        store_bytes(codes + i * kHalves, codec.encode(values[i], scale),
                    codec.encode(values[i + 1], scale));
      }
      if (!codec.is_signed) return;
      Halves below_range{};
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) below_range |= Codec::is_below_range(values[i], scale);
      if (any_lane(below_range)) raise_some(values, scale, span.random, index, codes);
    });
  }

 private:
  static constexpr int kVectors = kCodeBlock / kHalves;

  // Plain loops over local arrays, which the compiler vectorizes: Muon's time is in its products.
  TORCHOPS_INLINE static void decode_fine(const char* from, int scale, Halves* to) {
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(codes, from, sizeof codes);
    for (int i = 0; i < kCodeBlock; ++i) values[i] = FineCodec::decode(codes[i], scale) >> 16;
    memcpy(to, values, sizeof values);
  }

  TORCHOPS_INLINE static void encode_fine(const Halves* from, int scale, RandomStream random,
                                          uint32_t index, char* to) {
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(values, from, sizeof values);
    for (uint32_t i = 0; i < kCodeBlock; ++i) {
      codes[i] = FineCodec::encode(values[i], scale, random.draw(index + i));
    }
    memcpy(to, codes, sizeof codes);
  }

  // Few blocks come here, so it stays out of the loop.
  __attribute__((noinline)) static void raise_some(const Halves* from, int scale,
                                                   RandomStream random, uint32_t index, char* to) {
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(values, from, sizeof values);
    memcpy(codes, to, sizeof codes);
    for (uint32_t i = 0; i < kCodeBlock; ++i) {
      codes[i] |= Codec::rises(values[i], scale, random.draw(index + i));
    }
    memcpy(to, codes, sizeof codes);
  }

  template <Roles kRoles, class Work>
  TORCHOPS_INLINE static void for_each_state(const Span& span, const Work& work) {
#pragma GCC unroll 3
    for (int state = 0; state < kMaxStates; ++state) {
      if (!contains(kRoles, Role(kState0 + state))) continue;
      const bool is_signed = span.format.dtypes[kState0 + state] == DType::kInt8;
      is_signed ? work(state, Codec{true}) : work(state, Codec{false});
    }
  }

  Halves values_[kMaxStates][kVectors];
};

// For the loops that test their format as they go: one copy serves them all.
template <Roles kRoles, bool kFine>
__attribute__((noinline)) void decode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.decode<kRoles, kFine>(span, index);
}

template <Roles kRoles, bool kFine>
__attribute__((noinline)) void encode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.encode<kRoles, kFine>(span, index);
}

}  // namespace
}  // namespace torchops::cpu
