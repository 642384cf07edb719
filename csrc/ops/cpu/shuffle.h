// Picks lanes of two vectors, with whichever builtin the compiler has.
#pragma once

#include <utility>

#include "ops/common/inline.h"

namespace torchops::cpu {
namespace {

// Lane i of the result is lane Source::of(i) of `a` and `b` in a row. The lanes are integers.
template <class Source, class Raw, int... kLanes>
TORCHOPS_INLINE Raw shuffled(Raw a, Raw b, std::integer_sequence<int, kLanes...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Source::of(kLanes)...);
#else
  return __builtin_shuffle(a, b, Raw{Source::of(kLanes)...});
#endif
}

template <class Source, class Raw>
TORCHOPS_INLINE Raw shuffled(Raw a, Raw b) {
  return shuffled<Source>(a, b, std::make_integer_sequence<int, sizeof(Raw) / sizeof(a[0])>());
}

}  // namespace
}  // namespace torchops::cpu
