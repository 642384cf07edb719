// SGD without momentum, whose decay acts only where the step itself shrinks the weight
// (arXiv 2510.12402). It is Muon's last pass with `cautious_decay`.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

struct CautiousSgd {
  static constexpr Declaration kDeclaration{
      .name = "cautious_sgd",
      .inputs = {scalar("lr", kRate), scalar("weight_decay", kNonNegative)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad>;
    static constexpr Roles kWrites = kRoleSet<kWeight>;
    static constexpr int kSums = 0;

    GradFactor<T> unscale;
    T lr, weight_decay;

    TORCHOPS_INLINE Update(const Hyperparameters<CautiousSgd>& s, const TensorFacts&)
        : unscale(s.call), lr(s["lr"]), weight_decay(s["weight_decay"]) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V grad = unscale(e.grad);
      // By its sign alone, as the product of two small numbers may be 0.
      const V sign = select(e.weight < V(0), V(-1), V(1));
      const V decayed = weight_decay != 0 ? grad + V(weight_decay) * e.weight : grad;
      e.weight = e.weight - V(lr) * select(sign * grad < V(0), grad, decayed);
    }
  };
};

}  // namespace torchops
