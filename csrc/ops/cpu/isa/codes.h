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
  template <Roles kRoles>
  TORCHOPS_INLINE void decode(const Span& span, int64_t index) {
    for_each_state<kRoles>(span, [&](int state, Codec codec) __attribute__((always_inline)) {
      const char* codes = span.data[kState0 + state] + index;
      const int scale = span.scales[state][index / kCodeBlock];
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        values_[state][i] = codec.decode(load_bytes(codes + i * kHalves), scale);
      }
    });
  }

  template <Roles kRoles>
  TORCHOPS_INLINE void encode(const Span& span, int64_t index) const {
    for_each_state<kRoles>(span, [&](int state, Codec codec) __attribute__((always_inline)) {
      const Halves* values = values_[state];
      Halves largest{};
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        const auto rank = as<Halves>(Codec::rank(as<UnsignedHalves>(values[i])));
        largest = rank > largest ? rank : largest;
      }
      const int scale = codec.scale(largest_lane(largest));
      span.scales[state][index / kCodeBlock] = scale;
      char* codes = span.data[kState0 + state] + index;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; i += 2) {
        store_bytes(codes + i * kHalves, codec.encode(values[i], scale),
                    codec.encode(values[i + 1], scale));
      }
    });
  }

 private:
  static constexpr int kVectors = kCodeBlock / kHalves;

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
template <Roles kRoles>
__attribute__((noinline)) void decode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.decode<kRoles>(span, index);
}

template <Roles kRoles>
__attribute__((noinline)) void encode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.encode<kRoles>(span, index);
}

}  // namespace
}  // namespace torchops::cpu
