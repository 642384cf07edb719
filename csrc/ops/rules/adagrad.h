#pragma once

#include "ops/rules/plain_sgd.h"

namespace torchops {

struct Adagrad {
  static constexpr Declaration kDeclaration{
      .name = "adagrad",
      .op = "fused_adagrad_",
      .states = {{"sum", Codec::kUnsignedCodes}},
      .inputs = {scalar("lr", kRate), scalar("lr_decay", kNonNegative),
                 scalar("weight_decay", kNonNegative), scalar("eps", kNonNegative)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0>;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0>;
    static constexpr int kSums = 0;
    static constexpr StateCodecs kCodecs = kDeclaration.codecs();

    DecayedGradient<T> gradient;
    T step_size, eps;

    TORCHOPS_INLINE Update(const Hyperparameters<Adagrad>& s, const TensorFacts& facts)
        : gradient(s),
          step_size(s["lr"] / (1 + (facts.step - 1) * s["lr_decay"])),
          eps(facts.safe_eps(s["eps"])) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V grad = gradient(e);
      e.state[0] = e.state[0] + grad * grad;
      e.weight = e.weight - V(step_size) * (grad / (sqrt(e.state[0]) + V(eps)));
    }
  };
};

}  // namespace torchops
