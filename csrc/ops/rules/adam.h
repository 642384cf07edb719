// Adam and AdamW, and the inverse of their step.
#pragma once

#include "ops/rules/rule.h"

namespace torchops {

// The two moving averages, which LAMB shares.
template <class T>
struct Moments {
  T beta1, beta2, rest1, rest2;

  TORCHOPS_INLINE explicit Moments(const Settings& s)
      : beta1(s.beta1), beta2(s.beta2), rest1(1 - s.beta1), rest2(1 - s.beta2) {}

  template <class V>
  TORCHOPS_INLINE void advance(Element<V>& e, V grad) const {
    e.exp_avg = V(beta1) * e.exp_avg + V(rest1) * grad;
    e.exp_avg_sq = V(beta2) * e.exp_avg_sq + V(rest2) * grad * grad;
  }

  template <class V>
  TORCHOPS_INLINE void retreat(Element<V>& e, V grad) const {
    e.exp_avg = (e.exp_avg - V(rest1) * grad) / V(beta1);
    const V variance = (e.exp_avg_sq - V(rest2) * grad * grad) / V(beta2);
    e.exp_avg_sq = select(variance < V(0), V(0), variance);  // rounding can overshoot
  }
};

template <class T>
struct Adam {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kExpAvg, kExpAvgSq>;
  static constexpr Roles kWrites = kRoleSet<kWeight, kExpAvg, kExpAvgSq>;
  static constexpr int kSums = 0;

  Moments<T> moments;
  GradFactor<T> unscale;
  T l2_decay, shrink, step_size, root_correction, eps;
  bool adds_decay;

  TORCHOPS_INLINE Adam(const Settings& s, const TensorFacts& facts)
      : moments(s),
        unscale(s),
        l2_decay(s.decoupled_decay ? 0 : s.weight_decay),
        shrink(s.decoupled_decay ? s.lr * s.weight_decay : 0),
        step_size(s.lr / bias_correction(s, s.beta1, facts.step)),
        root_correction(1 / sqrt(bias_correction(s, s.beta2, facts.step))),
        eps(s.eps),
        adds_decay(l2_decay != 0) {}

  template <class V>
  TORCHOPS_INLINE V gradient(const Element<V>& e) const {
    const V grad = unscale(e.grad);
    return adds_decay ? grad + V(l2_decay) * e.weight : grad;
  }

  template <class V>
  TORCHOPS_INLINE V movement(const Element<V>& e) const {
    return V(step_size) * (e.exp_avg / (sqrt(e.exp_avg_sq) * V(root_correction) + V(eps)));
  }

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    moments.advance(e, gradient(e));
    // Not weight * (1 - shrink): in float that factor rounds a small decay away.
    e.weight = e.weight - (V(shrink) * e.weight + movement(e));
  }
};

template <class T>
struct AdamRollback {
  using Real = T;
  static constexpr Roles kReads = Adam<T>::kReads;
  static constexpr Roles kWrites = Adam<T>::kWrites;
  static constexpr int kSums = 0;

  Adam<T> forward;
  bool first_step;

  TORCHOPS_INLINE AdamRollback(const Settings& s, const TensorFacts& facts)
      : forward(s, facts), first_step(facts.step == 1) {}

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    e.weight = (e.weight + forward.movement(e)) / V(1 - forward.shrink);
    if (first_step) {
      // Rounding residue in the mean beside a zero variance would be divided by eps next step.
      e.exp_avg = e.exp_avg_sq = V(0);
    } else {
      forward.moments.retreat(e, forward.gradient(e));
    }
  }
};

}  // namespace torchops
