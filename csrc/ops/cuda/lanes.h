// The elements that one thread takes in one access, as a value for the rules. With a vector, the
// tests of dtypes and options are made once for all its lanes.
#pragma once

#include "ops/common/rounding.h"
#include "ops/cuda/grid.h"

namespace torchops::cuda {

template <class T, int kLanes>
struct Lanes {
  T lanes[kLanes];

  Lanes() = default;

  TORCHOPS_INLINE explicit Lanes(T value) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes[i] = value;
  }
};

// Returns the vector of `Type` whose lane i is `expression`.
#define TORCHOPS_RETURN_LANES(Type, expression)                  \
  Lanes<Type, kLanes> result;                                    \
  TORCHOPS_UNROLL                                                \
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = expression; \
  return result

#define TORCHOPS_LANES_OPERATOR(op, Type)                                                   \
  template <class T, int kLanes>                                                            \
  TORCHOPS_INLINE Lanes<Type, kLanes> operator op(Lanes<T, kLanes> a, Lanes<T, kLanes> b) { \
    TORCHOPS_RETURN_LANES(Type, a.lanes[i] op b.lanes[i]);                                  \
  }

TORCHOPS_LANES_OPERATOR(+, T)
TORCHOPS_LANES_OPERATOR(-, T)
TORCHOPS_LANES_OPERATOR(*, T)
TORCHOPS_LANES_OPERATOR(/, T)
TORCHOPS_LANES_OPERATOR(&, T)
TORCHOPS_LANES_OPERATOR(^, T)
TORCHOPS_LANES_OPERATOR(<, bool)
TORCHOPS_LANES_OPERATOR(==, bool)

#undef TORCHOPS_LANES_OPERATOR

template <int kLanes>
TORCHOPS_INLINE Lanes<uint32_t, kLanes> operator>>(Lanes<uint32_t, kLanes> x, int shift) {
  TORCHOPS_RETURN_LANES(uint32_t, x.lanes[i] >> shift);
}

template <class T, int kLanes>
TORCHOPS_INLINE Lanes<T, kLanes> select(Lanes<bool, kLanes> condition, Lanes<T, kLanes> if_true,
                                        Lanes<T, kLanes> if_false) {
  TORCHOPS_RETURN_LANES(T,
                        torchops::select(condition.lanes[i], if_true.lanes[i], if_false.lanes[i]));
}

template <class T, int kLanes>
TORCHOPS_INLINE Lanes<T, kLanes> sqrt(Lanes<T, kLanes> x) {
  TORCHOPS_RETURN_LANES(T, torchops::sqrt(x.lanes[i]));
}

template <int kLanes>
TORCHOPS_INLINE Lanes<uint32_t, kLanes> to_bits(Lanes<float, kLanes> x) {
  TORCHOPS_RETURN_LANES(uint32_t, torchops::to_bits(x.lanes[i]));
}

template <int kLanes>
TORCHOPS_INLINE Lanes<float, kLanes> from_bits(Lanes<uint32_t, kLanes> bits) {
  TORCHOPS_RETURN_LANES(float, torchops::from_bits(bits.lanes[i]));
}

// An index that is no constant would move the vector out of the registers.
template <class T, int kLanes>
TORCHOPS_INLINE void set_lane(Lanes<T, kLanes>& vector, int lane, T value) {
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) vector.lanes[i] = i == lane ? value : vector.lanes[i];
}

template <int kLanes>
TORCHOPS_INLINE Lanes<uint32_t, kLanes> counting_from(uint32_t first) {
  TORCHOPS_RETURN_LANES(uint32_t, first + i);
}

}  // namespace torchops::cuda
