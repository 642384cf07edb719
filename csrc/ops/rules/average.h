// An exponential moving average. The average takes the weight's place, and what it follows takes
// the gradient's. The rate is 1 - decay.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

struct Average {
  static constexpr Declaration kDeclaration{.name = "average", .inputs = {scalar("lr", kRate)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad>, kWrites = kRoleSet<kWeight>;
    static constexpr int kSums = 0;

    GradFactor<T> unscale;
    T rate;

    TORCHOPS_INLINE Update(const Hyperparameters<Average>& s, const TensorFacts&)
        : unscale(s.call), rate(s["lr"]) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      e.weight = e.weight + V(rate) * (unscale(e.grad) - e.weight);
    }
  };
};

}  // namespace torchops
