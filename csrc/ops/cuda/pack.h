// The elements that one thread takes in one access, as a value for the rules. With a pack, the
// tests of dtypes and options are made once for all its lanes.
#pragma once

#include "ops/common/rounding.h"
#include "ops/cuda/grid.h"

namespace torchops::cuda {

template <class T, int kLanes>
struct Pack {
  T lanes[kLanes];

  Pack() = default;

  TORCHOPS_INLINE explicit Pack(T value) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) lanes[i] = value;
  }
};

// Returns the pack of `Type` whose lane i is `expression`.
#define TORCHOPS_RETURN_LANES(Type, expression)                  \
  Pack<Type, kLanes> result;                                     \
  TORCHOPS_UNROLL                                                \
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = expression; \
  return result

#define TORCHOPS_PACK_OPERATOR(op, Type)                                                 \
  template <class T, int kLanes>                                                         \
  TORCHOPS_INLINE Pack<Type, kLanes> operator op(Pack<T, kLanes> a, Pack<T, kLanes> b) { \
    TORCHOPS_RETURN_LANES(Type, a.lanes[i] op b.lanes[i]);                               \
  }

TORCHOPS_PACK_OPERATOR(+, T)
TORCHOPS_PACK_OPERATOR(-, T)
TORCHOPS_PACK_OPERATOR(*, T)
TORCHOPS_PACK_OPERATOR(/, T)
TORCHOPS_PACK_OPERATOR(&, T)
TORCHOPS_PACK_OPERATOR(^, T)
TORCHOPS_PACK_OPERATOR(<, bool)
TORCHOPS_PACK_OPERATOR(==, bool)

#undef TORCHOPS_PACK_OPERATOR

template <int kLanes>
TORCHOPS_INLINE Pack<uint32_t, kLanes> operator>>(Pack<uint32_t, kLanes> x, int shift) {
  TORCHOPS_RETURN_LANES(uint32_t, x.lanes[i] >> shift);
}

template <class T, int kLanes>
TORCHOPS_INLINE Pack<T, kLanes> select(Pack<bool, kLanes> condition, Pack<T, kLanes> if_true,
                                       Pack<T, kLanes> if_false) {
  TORCHOPS_RETURN_LANES(T,
                        torchops::select(condition.lanes[i], if_true.lanes[i], if_false.lanes[i]));
}

template <class T, int kLanes>
TORCHOPS_INLINE Pack<T, kLanes> sqrt(Pack<T, kLanes> x) {
  TORCHOPS_RETURN_LANES(T, torchops::sqrt(x.lanes[i]));
}

template <int kLanes>
TORCHOPS_INLINE Pack<uint32_t, kLanes> to_bits(Pack<float, kLanes> x) {
  TORCHOPS_RETURN_LANES(uint32_t, torchops::to_bits(x.lanes[i]));
}

template <int kLanes>
TORCHOPS_INLINE Pack<float, kLanes> from_bits(Pack<uint32_t, kLanes> bits) {
  TORCHOPS_RETURN_LANES(float, torchops::from_bits(bits.lanes[i]));
}

// An index that is no constant would move the pack out of the registers.
template <class T, int kLanes>
TORCHOPS_INLINE void set_lane(Pack<T, kLanes>& pack, int lane, T value) {
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) pack.lanes[i] = i == lane ? value : pack.lanes[i];
}

template <int kLanes>
TORCHOPS_INLINE Pack<uint32_t, kLanes> counting_from(uint32_t first) {
  TORCHOPS_RETURN_LANES(uint32_t, first + i);
}

}  // namespace torchops::cuda
