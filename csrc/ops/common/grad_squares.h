// The pass of grad_norm.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

template <class T>
struct GradSquares {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kGrad>;
  static constexpr Roles kWrites = 0;
  static constexpr int kSums = 1;

  T shrink;  // see Note [Large loss scales]

  TORCHOPS_INLINE GradSquares(const CallValues& s, const TensorFacts&) : shrink(s.grad_shrink) {}

  template <class V>
  TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
    const V grad = e.grad * V(shrink);
    terms[0] = grad * grad;
  }
};

}  // namespace torchops
