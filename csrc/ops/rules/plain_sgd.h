// SGD without momentum, which keeps no state.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

// The gradient with L2 decay. Without decay, an infinite weight stays out of it.
template <class T>
struct DecayedGradient {
  GradFactor<T> unscale;
  T weight_decay;

  template <class Rule>
  TORCHOPS_INLINE explicit DecayedGradient(const Hyperparameters<Rule>& s)
      : unscale(s.call), weight_decay(s["weight_decay"]) {}

  template <class V>
  TORCHOPS_INLINE V operator()(const Element<V>& e) const {
    const V grad = unscale(e.grad);
    return weight_decay != 0 ? grad + V(weight_decay) * e.weight : grad;
  }
};

struct PlainSgd {
  static constexpr Declaration kDeclaration{
      .name = "plain_sgd", .inputs = {scalar("lr", kRate), scalar("weight_decay", kNonNegative)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad>;
    static constexpr Roles kWrites = kRoleSet<kWeight>;
    static constexpr int kSums = 0;

    DecayedGradient<T> gradient;
    T lr;

    TORCHOPS_INLINE Update(const Hyperparameters<PlainSgd>& s, const TensorFacts&)
        : gradient(s), lr(s["lr"]) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      e.weight = e.weight - V(lr) * gradient(e);
    }
  };
};

}  // namespace torchops
