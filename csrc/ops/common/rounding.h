// Stochastic rounding to 16 bits. The random bits are a pure function of the tensor's key, the
// step and the element's position, so threads, instruction sets and restarts cannot change them.
// torchops_ds/_codecs/random_bits.py is the same function.
//
// U is uint32_t or a SIMD vector of them.
#pragma once

#include <cstdint>
#include <cstring>

#include "ops/common/rule.h"

namespace torchops {

// An integer hash (multipliers from Wellons's hash prospector) with a key added halfway.
TORCHOPS_INLINE uint32_t scramble(uint32_t x, uint32_t key) {
  x = (x ^ (x >> 16)) * 0x7feb352du + key;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// The random bits of one tensor in one step.
struct RandomBits {
  static constexpr uint32_t kSpread = 0x85ebca6bu, kMix = 0xc2b2ae35u;  // both are MurmurHash3's

  uint32_t start = 0;  // the counter of the first element
  uint32_t key = 0;
  uint32_t spread = kSpread;

  RandomBits() = default;

  // rounding_key: a sequence's id in the high half, the first element's position in the low.
  TORCHOPS_INLINE RandomBits(uint64_t rounding_key, double step) {
    const auto id = static_cast<uint32_t>(rounding_key >> 32);
    const auto count = static_cast<uint32_t>(static_cast<uint64_t>(step));
    key = scramble(count, scramble(id, 0x9e3779b9u));
    start = scramble(id, scramble(count, 0x85ebca6bu)) + static_cast<uint32_t>(rounding_key);
  }

  // Every element draws the same bits, which lie in the middle of what this codec drops.
  TORCHOPS_INLINE static RandomBits to_nearest(Codec codec) {
    constexpr uint32_t kUndoMix = 0x7ed1b41du;
    static_assert(kMix * kUndoMix == 1);
    RandomBits constant;
    constant.spread = 0;
    // The last has 0x80000 for its low 20 bits, and 0x8008 for the high half of its remixed().
    constant.key = kUndoMix * (codec == Codec::kExtra8Bits  ? 0x80u
                               : codec == Codec::kFineCodes ? 0x80008000u
                                                            : 0xfa880000u);
    return constant;
  }

  // For the positions `first + lanes`. A light hash will do: it is one to one, so the well-mixed
  // `start` and `key` make an element's draws uniform and independent from step to step. The hash
  // only keeps neighbours apart. With constant `lanes`, a vector takes one multiplication.
  template <class U = uint32_t>
  TORCHOPS_INLINE U draw(uint32_t first, U lanes = U(0)) const {
    const U x = U((first + start) * spread) + lanes * U(spread);
    return (x ^ (x >> 13) ^ U(key)) * U(kMix);
  }
};

// Its high half is as good as independent of either half of the draw.
template <class U>
TORCHOPS_INLINE U remixed(U draw) {
  return draw * U(0x9e3779b1u);
}

// 16 uniform bits for each stored value of an element, from its one draw. All states but the
// first share theirs, so rounding keeps the order between a value and its running maximum.
template <class U>
TORCHOPS_INLINE U dither(U draw, Role role) {
  if (role == kState0) return draw & U(0xffffu);
  return (role == kWeight ? draw : remixed(draw)) >> 16;
}

TORCHOPS_INLINE uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

TORCHOPS_INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// One of the two nearest bfloat16 values, each with the chance that makes the mean exact. Nothing
// is carried from the largest on, so that a finite value stays finite, and a NaN a NaN.
template <class V, class U>
TORCHOPS_INLINE V round_to_bfloat16(V x, U dither) {
  const V size = from_bits(to_bits(x) & U(0x7fffffffu)), largest(0x1.fep127f);
  const V carried = select(size < largest, from_bits(to_bits(x) + dither), x);
  return from_bits(to_bits(carried) & U(0xffff0000u));
}

// The same for float16. Its subnormals are spaced like the octave above them, so they are lifted
// into that octave, rounded there, and lowered again. What lies beyond the largest is left to be
// rounded to nearest, so that a real overflow still shows.
template <class V, class U>
TORCHOPS_INLINE V round_to_float16(V x, U dither) {
  const U sign = to_bits(x) & U(0x80000000u);
  const V size = from_bits(to_bits(x) ^ sign), smallest_normal(0x1p-14f);
  const V lift = select(size < smallest_normal, smallest_normal, V(0));
  const V rounded = from_bits((to_bits(size + lift) + (dither >> 3)) & U(0xffffe000u)) - lift;
  return select(size < V(65504.0f), from_bits(to_bits(rounded) ^ sign), x);
}

}  // namespace torchops
