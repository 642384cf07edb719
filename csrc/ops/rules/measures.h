// Read-only passes.
#pragma once

#include "ops/rules/rule.h"

namespace torchops {

template <class T>
struct GradSquares {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kGrad>;
  static constexpr Roles kWrites = 0;
  static constexpr int kSums = 1;

  T shrink;  // see Note [Large loss scales]

  TORCHOPS_INLINE GradSquares(const Settings& s, const TensorFacts&) : shrink(s.grad_shrink) {}

  template <class V>
  TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
    const V grad = e.grad * V(shrink);
    terms[0] = grad * grad;
  }
};

// Sums to 0 if every value is finite and to NaN otherwise; large values cannot overflow it.
template <class T>
struct FiniteProbe {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kExpAvg, kExpAvgSq>;
  static constexpr Roles kWrites = 0;
  static constexpr int kSums = 1;

  TORCHOPS_INLINE FiniteProbe(const Settings&, const TensorFacts&) {}

  template <class V>
  TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
    terms[0] = e.weight * V(0) + e.grad * V(0) + e.exp_avg * V(0) + e.exp_avg_sq * V(0);
  }
};

}  // namespace torchops
