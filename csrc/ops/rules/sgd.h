// SGD with momentum.
#pragma once

#include "ops/rules/plain_sgd.h"

namespace torchops {

struct Sgd {
  static constexpr Declaration kDeclaration{
      .name = "sgd",
      .op = "fused_sgd_",
      .states = {{"momentum_buffer"}},
      .inputs = {scalar("lr", kRate), scalar("momentum", kNonNegative),
                 scalar("dampening", kFinite), scalar("weight_decay", kNonNegative),
                 flag("nesterov", false)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0>;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0>;
    static constexpr int kSums = 0;

    DecayedGradient<T> gradient;
    T lr, momentum, undamped;
    bool starts, nesterov;

    TORCHOPS_INLINE Update(const Hyperparameters<Sgd>& s, const TensorFacts& facts)
        : gradient(s),
          lr(s["lr"]),
          momentum(s["momentum"]),
          undamped(1 - s["dampening"]),
          starts(facts.step == 1 || s["momentum"] == 0),
          nesterov(s["nesterov"] != 0) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V grad = gradient(e);
      e.state[0] = starts ? grad : V(momentum) * e.state[0] + V(undamped) * grad;
      e.weight = e.weight - V(lr) * (nesterov ? grad + V(momentum) * e.state[0] : e.state[0]);
    }
  };
};

}  // namespace torchops
