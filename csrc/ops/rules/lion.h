#pragma once

#include "ops/rules/rule.h"

namespace torchops {

template <class T>
struct Lion {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kExpAvg>;
  static constexpr Roles kWrites = kRoleSet<kWeight, kExpAvg>;
  static constexpr int kSums = 0;

  GradFactor<T> unscale;
  T lr, weight_decay, beta1, beta2, rest1, rest2;

  TORCHOPS_INLINE Lion(const Settings& s, const TensorFacts&)
      : unscale(s),
        lr(s.lr),
        weight_decay(s.weight_decay),
        beta1(s.beta1),
        beta2(s.beta2),
        rest1(1 - s.beta1),
        rest2(1 - s.beta2) {}

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    const V grad = unscale(e.grad);
    const V blend = V(beta1) * e.exp_avg + V(rest1) * grad;
    // Zero and NaN pass through, so a NaN gradient shows in the weight instead of freezing it.
    const V sign = select(V(0) < blend, V(1), select(blend < V(0), V(-1), blend));
    e.weight = e.weight - V(lr) * (sign + V(weight_decay) * e.weight);
    e.exp_avg = V(beta2) * e.exp_avg + V(rest2) * grad;
  }
};

}  // namespace torchops
