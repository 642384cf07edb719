// DeepSpeed's variant of LAMB, in two passes around each tensor's norms. The second pass derives
// the direction again from the stored moments, so nothing parameter-sized is kept in between.
#pragma once

#include "ops/rules/adam.h"

namespace torchops {

struct Lamb {
  static constexpr Declaration kDeclaration{
      .name = "lamb",
      .op = "fused_lamb_",
      .states = {{"exp_avg"}, {"exp_avg_sq", Codec::kUnsignedCodes}},
      .inputs = {scalar("lr", kRate), scalar("beta1", kBeta, "betas[0]"),
                 scalar("beta2", kBeta, "betas[1]"), scalar("eps", kNonNegative),
                 scalar("weight_decay", kNonNegative), flag("bias_correction", true),
                 flag("eps_inside_sqrt", false), number("max_coeff", kBound, 10),
                 number("min_coeff", kNonNegative, 0.01, "max_coeff")},
      .two_passes = true};

  template <class T>
  struct Direction {
    T eps_inside, eps_outside, weight_decay;

    TORCHOPS_INLINE Direction(const Hyperparameters<Lamb>& s, const TensorFacts& facts)
        : eps_inside(s["eps_inside_sqrt"] ? s["eps"] : 0),
          eps_outside(facts.safe_eps(s["eps_inside_sqrt"] ? 0 : s["eps"])),
          weight_decay(s["weight_decay"]) {}

    template <class V>
    TORCHOPS_INLINE V operator()(const Element<V>& e) const {
      const V denominator = sqrt(e.state[1] + V(eps_inside)) + V(eps_outside);
      return e.state[0] / denominator + V(weight_decay) * e.weight;
    }
  };

  // Advances the moments, and sums the squares of the weight and of the direction.
  template <class T>
  struct Measure {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad, kState0, kState1>;
    static constexpr Roles kWrites = kRoleSet<kState0, kState1>;
    static constexpr int kSums = 2;

    Moments<T> moments;
    Direction<T> direction;
    GradFactor<T> unscale;

    TORCHOPS_INLINE Measure(const Hyperparameters<Lamb>& s, const TensorFacts& facts)
        : moments(s), direction(s, facts), unscale(s.call) {}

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

  // The trust ratio. A NaN norm gives a NaN ratio.
  TORCHOPS_INLINE static double report(const Hyperparameters<Lamb>& s, const Measured& measured) {
    const auto [weight_squares, direction_squares] = measured.sums;
    if (weight_squares == 0 || direction_squares == 0) return 1;
    const double ratio = sqrt(weight_squares) / sqrt(direction_squares);
    return ratio > s["max_coeff"]   ? s["max_coeff"]
           : ratio < s["min_coeff"] ? s["min_coeff"]
                                    : ratio;
  }

  template <class T>
  struct Update {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kWeight, kState0, kState1>;
    static constexpr Roles kWrites = kRoleSet<kWeight>;
    static constexpr int kSums = 0;

    Direction<T> direction;
    T step_size;

    TORCHOPS_INLINE Update(const Hyperparameters<Lamb>& s, const TensorFacts& facts)
        : direction(s, facts),
          step_size(s["lr"] * facts.report * sqrt(bias_correction(s, s["beta2"], facts.step)) /
                    bias_correction(s, s["beta1"], facts.step)) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      e.weight = e.weight - V(step_size) * direction(e);
    }
  };
};

}  // namespace torchops
