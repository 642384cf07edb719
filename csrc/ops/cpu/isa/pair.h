// Two vectors that go through a rule in step. A rule is one long chain of dependent operations, and
// the CPU's scheduler alone cannot look far enough ahead to overlap two of them.
#pragma once

#include "ops/cpu/isa/vector.h"

namespace torchops::cpu {
namespace {

template <class T>
struct Pair {
  using Half = Vector<T>;
  static constexpr int kLanes = 2 * Half::kLanes;

  struct Mask {
    typename Half::Mask a, b;
  };

  Half a, b;

  Pair() = default;
  TORCHOPS_INLINE Pair(Half a, Half b) : a(a), b(b) {}
  TORCHOPS_INLINE explicit Pair(T value) : a(value), b(value) {}

  // 0, 1, 2, ...
  TORCHOPS_INLINE static Pair lane_numbers() {
    return {Half::lane_numbers(), Half::lane_numbers() + Half(Half::kLanes)};
  }

  TORCHOPS_INLINE Pair operator+(Pair other) const { return {a + other.a, b + other.b}; }
  TORCHOPS_INLINE Pair operator-(Pair other) const { return {a - other.a, b - other.b}; }
  TORCHOPS_INLINE Pair operator*(Pair other) const { return {a * other.a, b * other.b}; }
  TORCHOPS_INLINE Pair operator/(Pair other) const { return {a / other.a, b / other.b}; }
  TORCHOPS_INLINE Pair operator&(Pair other) const { return {a & other.a, b & other.b}; }
  TORCHOPS_INLINE Pair operator^(Pair other) const { return {a ^ other.a, b ^ other.b}; }
  TORCHOPS_INLINE Pair operator>>(int bits) const { return {a >> bits, b >> bits}; }
  TORCHOPS_INLINE Mask operator<(Pair other) const { return {a < other.a, b < other.b}; }
  TORCHOPS_INLINE Mask operator==(Pair other) const { return {a == other.a, b == other.b}; }

  TORCHOPS_INLINE friend Pair select(Mask mask, Pair if_true, Pair if_false) {
    return {select(mask.a, if_true.a, if_false.a), select(mask.b, if_true.b, if_false.b)};
  }
};

template <class T>
TORCHOPS_INLINE Pair<T> sqrt(Pair<T> x) {
  return {sqrt(x.a), sqrt(x.b)};
}

#if defined(__AVX2__)
// One instruction in place of two: it gives its second operand for a NaN.
TORCHOPS_INLINE Pair<float> nan_to_infinity(Pair<float> x) {
  const auto bounded = [](Floats half) __attribute__((always_inline)) {
#if defined(__AVX512F__)
    return Floats::of(_mm512_maskz_min_ps(-1, half.raw, Floats(INFINITY).raw));
#else
    return Floats::of(_mm256_min_ps(half.raw, Floats(INFINITY).raw));
#endif
  };
  return {bounded(x.a), bounded(x.b)};
}
#endif

TORCHOPS_INLINE Pair<uint32_t> to_bits(Pair<float> x) { return {to_bits(x.a), to_bits(x.b)}; }
TORCHOPS_INLINE Pair<float> from_bits(Pair<uint32_t> x) { return {from_bits(x.a), from_bits(x.b)}; }

}  // namespace
}  // namespace torchops::cpu
