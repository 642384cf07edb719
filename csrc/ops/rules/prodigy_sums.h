// The sums from which Prodigy (Mishchenko and Defazio, 2024) estimates the distance to a solution.
// Its update is Adam's kernel. See torchops_ds/_rules/prodigy.py.
#pragma once

#include "ops/rules/plain_sgd.h"

namespace torchops {

struct ProdigySums {
  // "lr" is the weight of this gradient in s.
  static constexpr Declaration kDeclaration{
      .name = "prodigy_sums",
      .states = {{"s", Codec::kFloats}, {"p0", Codec::kFloats}},
      .inputs = {scalar("lr", kRate), scalar("beta3", kShare),
                 scalar("weight_decay", kNonNegative)},
      .two_passes = true,
      .only_measures = true};

  // Advances s, and sums grad * (p0 - weight) and |s|.
  template <class T>
  struct Measure {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0, kState1>;
    static constexpr Roles kWrites = kRoleSet<kState0>;
    static constexpr int kSums = 2;
    static constexpr StateCodecs kCodecs = kDeclaration.codecs();

    DecayedGradient<T> gradient;
    T kept, taken;

    TORCHOPS_INLINE Measure(const Hyperparameters<ProdigySums>& s, const TensorFacts&)
        : gradient(s), kept(s["beta3"]), taken(s["lr"]) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      e.grad = gradient(e);
      e.state[0] = V(kept) * e.state[0] + V(taken) * e.grad;
    }

    template <class V>
    TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
      terms[0] = e.grad * (e.state[1] - e.weight);
      terms[1] = select(e.state[0] < V(0), V(0) - e.state[0], e.state[0]);
    }
  };
};

}  // namespace torchops
