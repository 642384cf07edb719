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
  template <class Rule>
  TORCHOPS_INLINE void decode(const Span& span, const Format& format, int64_t index) {
    for_each_state<Rule::kReads>(
        format, [&](int state, CoarseCodec codec) __attribute__((always_inline)) {
          const char* codes = span.data[kState0 + state] + index;
          const int scale = span.scales[state][index / kCodeBlock];
          Halves* values = values_[state];
          if (has_fine_codes<Rule>(Role(kState0 + state))) return decode_fine(codes, scale, values);
          if (any_lane(largest_bytes<kCodeBlock>(codes, ~codec.top()) == 0xff)) [[unlikely]] {
            return decode_with_infinities(codec, codes, scale, values);
          }
          decode_block<false>(codec, codes, scale, values);
        });
  }

  template <class Rule>
  TORCHOPS_INLINE void encode(const Span& span, const Format& format, int64_t index) const {
    for_each_state<Rule::kWrites>(
        format, [&](int state, CoarseCodec codec) __attribute__((always_inline)) {
          const Halves* values = values_[state];
          char* codes = span.data[kState0 + state] + index;
          uint8_t& scale = span.scales[state][index / kCodeBlock];
          if (has_fine_codes<Rule>(Role(kState0 + state))) {
            scale = FineCodec::scale(largest_rank(values));
            encode_fine(values, scale, span.random, index, codes);
          } else if (!encode_ordinary(codec, values, scale, codes)) [[unlikely]] {
            encode_any(codec, values, scale, span.random, index, codes);
          }
        });
  }

 private:
  static constexpr int kVectors = kCodeBlock / kHalves;

  template <bool kMayBeInfinite>
  TORCHOPS_INLINE static void decode_block(CoarseCodec codec, const char* from, int scale,
                                           Halves* to) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i, from += kHalves) {
      const Halves codes = codec.is_signed ? load_signed_bytes(from) : load_bytes(from);
      to[i] = codec.decode<kMayBeInfinite>(codes, scale);
    }
  }

  template <bool kMayBeInfinite>
  TORCHOPS_INLINE static void encode_block(CoarseCodec codec, const Halves* from, int scale,
                                           char* to) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; i += 2) {
      store_bytes(to + i * kHalves, codec.encode<kMayBeInfinite>(from[i], scale),
                  codec.encode<kMayBeInfinite>(from[i + 1], scale));
    }
  }

  // Fails if the block has an infinity, or a signed value below its range.
  TORCHOPS_INLINE static bool encode_ordinary(CoarseCodec codec, const Halves* from, uint8_t& scale,
                                              char* to) {
    Halves values[kVectors], largest{};  // a copy, which no store can change
    UnsignedHalves least = ~UnsignedHalves{};
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      const Halves steps = CoarseCodec::steps(values[i] = from[i]);
      largest = steps > largest ? steps : largest;
      least = CoarseCodec::smaller(least, as<UnsignedHalves>(steps) - 1);  // 0 wraps around
    }
    const int rank = CoarseCodec::rank(largest_lane(largest) << 4), found = codec.scale(rank);
    if (rank > INT16_MAX) return false;
    if (codec.is_signed && any_lane(least < static_cast<uint16_t>(8 * found))) return false;
    scale = found;
    encode_block<false>(codec, values, found, to);
    return true;
  }

  TORCHOPS_INLINE static int largest_rank(const Halves* values) {
    Halves largest{};
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      const auto rank = as<Halves>(CoarseCodec::rank(as<UnsignedHalves>(values[i])));
      largest = rank > largest ? rank : largest;
    }
    return largest_lane(largest);
  }

  // Few blocks come to these two, so they stay out of the loop.
  __attribute__((noinline)) static void decode_with_infinities(CoarseCodec codec, const char* from,
                                                               int scale, Halves* to) {
    decode_block<true>(codec, from, scale, to);
  }

  __attribute__((noinline)) static void encode_any(CoarseCodec codec, const Halves* from,
                                                   uint8_t& scale, RandomBits random,
                                                   uint32_t index, char* to) {
    const int found = scale = codec.scale(largest_rank(from));
    encode_block<true>(codec, from, found, to);
    if (!codec.is_signed) return;
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(values, from, sizeof values);
    memcpy(codes, to, sizeof codes);
    for (uint32_t i = 0; i < kCodeBlock; ++i) {
      codes[i] |= CoarseCodec::rises(values[i], found, random.draw(index + i));
    }
    memcpy(to, codes, sizeof codes);
  }

  // Plain loops over local arrays, which the compiler vectorizes: Muon's time is in its products.
  TORCHOPS_INLINE static void decode_fine(const char* from, int scale, Halves* to) {
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(codes, from, sizeof codes);
    for (int i = 0; i < kCodeBlock; ++i) values[i] = FineCodec::decode(codes[i], scale) >> 16;
    memcpy(to, values, sizeof values);
  }

  TORCHOPS_INLINE static void encode_fine(const Halves* from, int scale, RandomBits random,
                                          uint32_t index, char* to) {
    uint8_t codes[kCodeBlock];
    uint16_t values[kCodeBlock];
    memcpy(values, from, sizeof values);
    for (uint32_t i = 0; i < kCodeBlock; ++i) {
      codes[i] = FineCodec::encode(values[i], scale, random.draw(index + i));
    }
    memcpy(to, codes, sizeof codes);
  }

  template <Roles kRoles, class Work>
  TORCHOPS_INLINE static void for_each_state(const Format& format, const Work& work) {
#pragma GCC unroll 4
    for (int state = 0; state < kMaxStates; ++state) {
      if (!contains(kRoles, Role(kState0 + state))) continue;
      const Codec codec = format.codecs.states[state];
      if (codec == Codec::kUnsignedCodes) {
        work(state, CoarseCodec{false});
      } else if (codec != Codec::kFloats) {
        work(state, CoarseCodec{true});
      }
    }
  }

  Halves values_[kMaxStates][kVectors];
};

// For the loops that test their format as they go: one copy serves them all.
template <class Rule>
__attribute__((noinline)) void decode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.decode<Rule>(span, span.format, index);
}

template <class Rule>
__attribute__((noinline)) void encode_apart(DecodedBlock& block, const Span& span, int64_t index) {
  block.encode<Rule>(span, span.format, index);
}

}  // namespace
}  // namespace torchops::cpu
