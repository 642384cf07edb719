// DeepSpeed's variant of LAMB, in two passes around each tensor's norms. The second pass derives
// the direction again from the stored moments, so nothing parameter-sized is kept in between.
#pragma once

#include "ops/rules/adam.h"

namespace torchops {

template <class T>
struct LambDirection {
  T eps_inside, eps_outside, weight_decay;

  TORCHOPS_INLINE explicit LambDirection(const Settings& s)
      : eps_inside(s.eps_inside_sqrt ? s.eps : 0),
        eps_outside(s.eps_inside_sqrt ? 0 : s.eps),
        weight_decay(s.weight_decay) {}

  template <class V>
  TORCHOPS_INLINE V operator()(const Element<V>& e) const {
    const V denominator = sqrt(e.exp_avg_sq + V(eps_inside)) + V(eps_outside);
    return e.exp_avg / denominator + V(weight_decay) * e.weight;
  }
};

// Advances the moments, and sums the squares of the weight and of the direction.
template <class T>
struct LambMoments {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kExpAvg, kExpAvgSq>;
  static constexpr Roles kWrites = kRoleSet<kExpAvg, kExpAvgSq>;
  static constexpr int kSums = 2;

  Moments<T> moments;
  LambDirection<T> direction;
  GradFactor<T> unscale;

  TORCHOPS_INLINE LambMoments(const Settings& s, const TensorFacts&)
      : moments(s), direction(s), unscale(s) {}

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    moments.advance(e, unscale(e.grad));
  }

  template <class V>
  TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
    const V u = direction(e);
    terms[0] = e.weight * e.weight;
    terms[1] = u * u;
  }
};

// A NaN norm gives a NaN ratio.
TORCHOPS_INLINE double trust_ratio(const Settings& s, double weight_squares,
                                   double direction_squares) {
  if (weight_squares == 0 || direction_squares == 0) return 1;
  const double ratio = sqrt(weight_squares) / sqrt(direction_squares);
  return ratio > s.max_coeff ? s.max_coeff : ratio < s.min_coeff ? s.min_coeff : ratio;
}

template <class T>
struct LambApply {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kExpAvg, kExpAvgSq>;
  static constexpr Roles kWrites = kRoleSet<kWeight>;
  static constexpr int kSums = 0;

  LambDirection<T> direction;
  T step_size;

  TORCHOPS_INLINE LambApply(const Settings& s, const TensorFacts& facts)
      : direction(s),
        step_size(s.lr * facts.trust_ratio * sqrt(bias_correction(s, s.beta2, facts.step)) /
                  bias_correction(s, s.beta1, facts.step)) {}

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    e.weight = e.weight - V(step_size) * direction(e);
  }
};

}  // namespace torchops
