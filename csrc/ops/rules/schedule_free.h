// Schedule-Free AdamW (Defazio et al., 2024). The paper has three points:
//
//   z <- z - lr * u        where u is AdamW's direction at y, without a momentum
//   x <- (1 - c) x + c z   where c is this step's share of the average
//   y  = beta1 x + (1 - beta1) z
//
// The weight is y. The first state is z - y, which is small, and so loses little in 16 bits.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

struct ScheduleFree {
  // k, lr_max and weight_sum are as the last step has left them. The caller advances them.
  static constexpr Declaration kDeclaration{
      .name = "schedule_free",
      .states = {{"z_minus_y", Codec::kFloats}, {"exp_avg_sq", Codec::kUnsignedCodes}},
      .inputs = {scalar("lr", kRate), scalar("beta1", kBeta, "betas[0]"),
                 scalar("beta2", kBeta, "betas[1]"), scalar("eps", kNonNegative),
                 scalar("weight_decay", kNonNegative), scalar("k", kNonNegative),
                 scalar("lr_max", kFinite), scalar("weight_sum", kNonNegative),
                 number("warmup_steps", kNonNegative, 0), number("r", kFinite, 0),
                 number("weight_lr_power", kNonNegative, 2)}};

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0, kState1>;
    static constexpr Roles kReads = kWrites | kRoleSet<kGrad>;
    static constexpr int kSums = 0;
    static constexpr StateCodecs kCodecs = kDeclaration.codecs();
    static constexpr bool kManyRegisters = true;

    GradFactor<T> unscale;
    T beta2, rest2, root_correction, eps, weight_decay;
    T share, step_of_y, step_of_offset;

    TORCHOPS_INLINE Update(const Hyperparameters<ScheduleFree>& s, const TensorFacts& facts)
        : unscale(s.call),
          beta2(s["beta2"]),
          rest2(1 - s["beta2"]),
          root_correction(1 / sqrt(1 - ::pow(s["beta2"], s["k"] + 1))),
          eps(facts.safe_eps(s["eps"])),
          weight_decay(s["weight_decay"]) {
      const double step = s["k"] + 1, warmup = s["warmup_steps"];
      const double lr = step < warmup ? s["lr"] * step / warmup : s["lr"];
      const double weight =
          ::pow(step, s["r"]) * ::pow(lr > s["lr_max"] ? lr : s["lr_max"], s["weight_lr_power"]);
      const double c = weight > 0 ? weight / (s["weight_sum"] + weight) : 0;
      share = c;
      step_of_offset = lr * s["beta1"] * (1 - c);
      step_of_y = lr * (1 - s["beta1"] * (1 - c));
    }

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V grad = unscale(e.grad), pull = V(share) * e.state[0];
      e.state[1] = V(beta2) * e.state[1] + V(rest2) * grad * grad;
      const V u =
          grad / (sqrt(e.state[1]) * V(root_correction) + V(eps)) + V(weight_decay) * e.weight;
      e.weight = e.weight + (pull - V(step_of_y) * u);
      e.state[0] = e.state[0] - (pull + V(step_of_offset) * u);
    }
  };
};

}  // namespace torchops
