// Adam and AdamW.
#pragma once

#include "ops/common/rule.h"

namespace torchops {

// The two moving averages.
template <class T>
struct Moments {
  T beta1, beta2, rest1, rest2;

  template <class Rule>
  TORCHOPS_INLINE explicit Moments(const Hyperparameters<Rule>& s)
      : beta1(s["beta1"]), beta2(s["beta2"]), rest1(1 - s["beta1"]), rest2(1 - s["beta2"]) {}

  template <class V>
  TORCHOPS_INLINE void advance(Element<V>& e, V grad) const {
    e.state[0] = V(beta1) * e.state[0] + V(rest1) * grad;
    e.state[1] = V(beta2) * e.state[1] + V(rest2) * grad * grad;
  }
};

template <class Rule>
TORCHOPS_INLINE double bias_correction(const Hyperparameters<Rule>& s, double beta, double step) {
  return s["bias_correction"] ? 1 - ::pow(beta, step) : 1;
}

// What Adam's relatives have in common with it.
template <class T>
struct AdamTerms {
  using Real = T;
  static constexpr int kSums = 0;

  Moments<T> moments;
  GradFactor<T> unscale;
  T l2_decay, shrink, step_size, root_correction, eps;
  bool adds_decay;

  template <class Rule>
  TORCHOPS_INLINE AdamTerms(const Hyperparameters<Rule>& s, const TensorFacts& facts)
      : moments(s),
        unscale(s.call),
        l2_decay(s["adam_w_mode"] ? 0 : s["weight_decay"]),
        shrink(s["adam_w_mode"] ? s["lr"] * s["weight_decay"] : 0),
        step_size(s["lr"] / bias_correction(s, s["beta1"], facts.step)),
        root_correction(1 / sqrt(bias_correction(s, s["beta2"], facts.step))),
        eps(facts.safe_eps(s["eps"])),
        adds_decay(l2_decay != 0) {}

  template <class V>
  TORCHOPS_INLINE V gradient(const Element<V>& e) const {
    const V grad = unscale(e.grad);
    return adds_decay ? grad + V(l2_decay) * e.weight : grad;
  }

  template <class V>
  TORCHOPS_INLINE V movement(V mean, V variance) const {
    return V(step_size) * (mean / (sqrt(variance) * V(root_correction) + V(eps)));
  }

  template <class V>
  TORCHOPS_INLINE void move(Element<V>& e, V variance) const {
    // Not weight * (1 - shrink): in float that factor rounds a small decay away.
    e.weight = e.weight - (V(shrink) * e.weight + movement(e.state[0], variance));
  }
};

constexpr Declaration declare_like_adam(const char* name, const char* op,
                                        const char* third_state = nullptr) {
  return {.name = name,
          .op = op,
          .states = {{"exp_avg"},
                     {"exp_avg_sq", Codec::kUnsignedCodes},
                     {third_state, Codec::kUnsignedCodes}},
          .inputs = {scalar("lr", kRate), scalar("beta1", kBeta, "betas[0]"),
                     scalar("beta2", kBeta, "betas[1]"), scalar("eps", kNonNegative),
                     scalar("weight_decay", kNonNegative),
                     flag("adam_w_mode", true, "decoupled_weight_decay"),
                     flag("bias_correction", true)}};
}

struct Adam {
  static constexpr Declaration kDeclaration = declare_like_adam("adam", "fused_adam_");

  template <class T>
  struct Update : AdamTerms<T> {
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0, kState1>;
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0, kState1>;
    static constexpr bool kOftenCopies = true;  // under ZenFlow

    TORCHOPS_INLINE Update(const Hyperparameters<Adam>& s, const TensorFacts& facts)
        : AdamTerms<T>(s, facts) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      this->moments.advance(e, this->gradient(e));
      this->move(e, e.state[1]);
    }
  };
};

}  // namespace torchops
