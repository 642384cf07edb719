#pragma once

#include "ops/common/rule.h"

namespace torchops {

struct Lion {
  static constexpr Declaration kDeclaration{
      .name = "lion",
      .op = "fused_lion_",
      .states = {{"exp_avg"}},
      .inputs = {scalar("lr", kRate), scalar("beta1", kBeta, "betas[0]"),
                 scalar("beta2", kBeta, "betas[1]"), scalar("weight_decay", kNonNegative)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0>;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0>;
    static constexpr int kSums = 0;

    GradFactor<T> unscale;
    T lr, weight_decay, beta1, beta2, rest1, rest2;

    TORCHOPS_INLINE Update(const Hyperparameters<Lion>& s, const TensorFacts&)
        : unscale(s.call),
          lr(s["lr"]),
          weight_decay(s["weight_decay"]),
          beta1(s["beta1"]),
          beta2(s["beta2"]),
          rest1(1 - s["beta1"]),
          rest2(1 - s["beta2"]) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V grad = unscale(e.grad);
      const V blend = V(beta1) * e.state[0] + V(rest1) * grad;
      // Zero and NaN pass through, so a NaN gradient shows in the weight instead of freezing it.
      const V sign = select(V(0) < blend, V(1), select(blend < V(0), V(-1), blend));
      e.weight = e.weight - V(lr) * (sign + V(weight_decay) * e.weight);
      e.state[0] = V(beta2) * e.state[0] + V(rest2) * grad;
    }
  };
};

}  // namespace torchops
