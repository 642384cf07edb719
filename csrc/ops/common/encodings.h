// State in 8 bits, and weights with extra bits. Checkpoints hold both, so this is frozen:
// docs/reference/formats.md has the promise, and torchops_ds/_codecs the same functions.
//
// Note [Codes]
// A value is first rounded to 3 bits of mantissa, by itself, which makes it a bfloat16 whose last 4
// bits are 0. Only then does its block matter: the code is that exponent and mantissa, less 8 times
// the block's scale. So encoding what was decoded changes nothing, and a value in range is the
// same in whichever block it lies.
#pragma once

#include "ops/common/rounding.h"

namespace torchops {

inline constexpr int kCodeBlock = 128;
inline constexpr uint32_t kCoarseBits = 0xfff00000;

TORCHOPS_INLINE constexpr int64_t code_blocks(int64_t numel) {
  return (numel + kCodeBlock - 1) / kCodeBlock;
}

template <class V>
TORCHOPS_INLINE V nan_to_infinity(V x) {
  return select(x < V(INFINITY), x, V(INFINITY));
}

// Its kCoarseBits are x, rounded stochastically; a CoarseCodec ignores the others. A NaN becomes an
// infinity. All states share one dither, so that their errors partly cancel in a quotient. The
// weight's has other leading bits: LAMB moves it by the rounded states, and a likeness would bias
// it.
template <class V, class U>
TORCHOPS_INLINE U coarsen(V x, U draw) {
  return to_bits(nan_to_infinity(x)) + (draw & U(~kCoarseBits));
}

// Between codes and the bits of coarse bfloat16 values. I is int, or a SIMD vector of int16_t.
struct CoarseCodec {
  bool is_signed;

  TORCHOPS_INLINE static CoarseCodec of(Codec codec) { return {codec != Codec::kUnsignedCodes}; }

  // The magnitude that stands for infinity.
  TORCHOPS_INLINE int16_t top() const { return is_signed ? 127 : 255; }

  // As an int16_t, it orders finite values by magnitude and is negative for an infinity.
  template <class I>
  TORCHOPS_INLINE static I rank(I value) {
    return (value & 0x7fff) + 0x80;
  }

  // The least with which a block's largest rank has a code.
  TORCHOPS_INLINE int scale(int largest_rank) const {
    const int excess = (largest_rank >> 4) - top();
    return excess > 0 ? excess >> 3 : 0;
  }

  // The exponent and mantissa, which a code counts from 8 times its scale.
  template <class I>
  TORCHOPS_INLINE static I steps(I value) {
    return (value & 0x7fff) >> 4;
  }

  // What is too small becomes 0 if it has a sign, until `rises` has had its say. A variance becomes
  // size 1, as a step divides by it. Most blocks have no infinity, and back ends test for that
  // once.
  template <bool kMayBeInfinite = true, class I>
  TORCHOPS_INLINE I encode(I value, int scale) const {
    const I least = is_signed ? I{} : smaller(steps(value), I{} + 1);
    const I above = steps(value) - static_cast<int16_t>(8 * scale);
    I code = above > least ? above : least;
    if constexpr (kMayBeInfinite) code = smaller(code, I{} + top());
    return is_signed ? code | (value >> 8 & 0x80) : code;
  }

  // Not 0, and yet less than size 1.
  template <class I>
  TORCHOPS_INLINE static auto is_below_range(I value, int scale) {
    return (steps(value) > 0) & (steps(value) <= static_cast<int16_t>(8 * scale));
  }

  // Whether a signed value below the range becomes size 1, with the chance that makes the mean
  // exact. Else a small gradient beside a large one would never build up a momentum.
  TORCHOPS_INLINE static bool rises(int value, int scale, uint32_t draw) {
    const int octave = (value & 0x7fff) >> 7, mantissa = value >> 4 & 7;
    const int eighths = octave > 0 ? 8 + mantissa : 2 * mantissa;
    // Size 1 is 9 eighths of the octave `scale`. The dither stands for the middle of its interval.
    const int dither = static_cast<int>(remixed(draw) >> 16);
    const int shift = scale > octave ? smaller(scale - octave, 31) : 0;
    return is_below_range(value, scale) & (9 * (2 * dither + 1) <= eighths << 17 >> shift);
  }

  // A signed `code` is sign-extended. Only the low 16 bits of the result count.
  template <bool kMayBeInfinite = true, class I>
  TORCHOPS_INLINE I decode(I code, int scale) const {
    const I shifted = is_signed ? code << 4 & static_cast<int16_t>(0x87f0) : code << 4;
    const I size = is_signed ? shifted & 0x7f0 : shifted;
    const I finite = shifted + (size == 0 ? I{} : I{} + static_cast<int16_t>(scale << 7));
    if constexpr (!kMayBeInfinite) return finite;
    return size == static_cast<int16_t>(top() << 4) ? (shifted ^ size) | 0x7f80 : finite;
  }

  template <class I>
  TORCHOPS_INLINE static I smaller(I a, I b) {
    return a < b ? a : b;
  }
};

// Note [Fine codes]
// Muon's orthogonalization gives the noise in a momentum the size of its signal, so the absolute
// error counts, where Adam's quotient minds the relative one. A fine code therefore has 5 bits of
// mantissa, and only 3 octaves. Below them lie 32 even steps down to 0, like a float's subnormals.
// As those depend on the block, a value is rounded twice: to bfloat16 with the low half of its
// draw, and to its code with the high half. Codes are bfloat16 values, so the chances are those of
// one rounding.
struct FineCodec {
  static constexpr int kTop = 127;  // stands for infinity

  // The least with which a block's largest CoarseCodec::rank has a size at or above it.
  TORCHOPS_INLINE static int scale(int largest_rank) {
    const int excess = largest_rank - 1 - 4 * (kTop - 1);
    return excess > 0 ? excess >> 7 : 0;
  }

  // `value` has the bits of a bfloat16.
  TORCHOPS_INLINE static int encode(int value, int scale, uint32_t draw) {
    const int magnitude = value & 0x7fff;
    const int octave = CoarseCodec::smaller(magnitude < 0x80 ? 0 : (magnitude >> 7) - 1, scale);
    const int exact = (magnitude - (octave << 7)) << 14 >> CoarseCodec::smaller(scale - octave, 31);
    const int size = magnitude < 0x7f80 ? (exact + static_cast<int>(draw >> 16)) >> 16 : kTop;
    return size | (value >> 8 & 0x80);
  }

  // The bits of a float. `code` is 0 to 255.
  TORCHOPS_INLINE static uint32_t decode(uint32_t code, uint32_t scale) {
    const uint32_t size = code & 0x7f, is_small = size < 32;
    const uint32_t octave = (scale + is_small) << 23;
    const float finite = from_bits(octave + (size << 18)) - from_bits(octave & -is_small);
    const uint32_t infinite = -static_cast<uint32_t>(size == kTop);
    return (to_bits(finite) & ~infinite) | (0x7f800000u & infinite) | (code & 0x80) << 24;
  }
};

// Note [Extra bits]
// They are a signed number, which added to the bits of the bfloat16 weight gives those of a float.
// So the weight is that float's nearest, and whatever the user writes there holds. `extra` is
// scaled to 16 bits.
template <class V, class U>
TORCHOPS_INLINE V with_extra_bits(V weight, U extra) {
  // Bits that were left beside a weight which has been set to 0 can carry into a NaN.
  const V whole = from_bits(to_bits(weight) + extra);
  return select(whole == whole, whole, weight);
}

// The low half of the result holds the extra bits, and weight_of gives the rest.
template <class V, class U>
TORCHOPS_INLINE U bits_to_split(V whole, U dither) {
  return to_bits(select(whole == whole, whole, from_bits(U(0x7fc00000u)))) + dither;
}

template <class U>
TORCHOPS_INLINE U weight_of(U bits) {
  return bits + U(0x8000u);
}

}  // namespace torchops
