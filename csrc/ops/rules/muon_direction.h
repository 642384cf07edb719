// Muon's first pass. It advances the momentum, and writes what is to be orthogonalized in the
// weight's place, so its `params` are a workspace. See torchops_ds/_rules/muon.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

struct MuonDirection {
  // With the last pass's lr and weight_decay, so that one check covers a whole step.
  static constexpr Declaration kDeclaration{
      .name = "muon_direction",
      .states = {{"momentum_buffer", Codec::kFineCodes}},
      .inputs = {scalar("lr", kRate), scalar("momentum", kNonNegative),
                 scalar("weight_decay", kNonNegative), flag("nesterov", true)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kGrad, kState0>;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0>;
    static constexpr int kSums = 0;
    static constexpr StateCodecs kCodecs = kDeclaration.codecs();

    GradFactor<T> unscale;
    T kept, taken;
    bool nesterov;

    TORCHOPS_INLINE Update(const Hyperparameters<MuonDirection>& s, const TensorFacts&)
        : unscale(s.call),
          kept(s["momentum"]),
          taken(1 - s["momentum"]),
          nesterov(s["nesterov"] != 0) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V share = V(taken) * unscale(e.grad);
      e.state[0] = V(kept) * e.state[0] + share;
      e.weight = nesterov ? V(kept) * e.state[0] + share : e.state[0];
    }
  };
};

}  // namespace torchops
