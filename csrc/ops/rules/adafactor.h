// Adafactor (Shazeer and Stern, 2018). See Note [Factored rules].
//
// With a relative step, eps1 bounds the variance from below, as in torch. Without one, it is added
// to every square, as in transformers.
#pragma once

#include <type_traits>

#include "ops/common/rule.h"

namespace torchops {

template <class Rule, bool kMomentum>
struct AdafactorPasses {
  template <class T>
  TORCHOPS_INLINE static double eps1(const Hyperparameters<Rule>& s) {
    if (!s["default_eps1"]) return s["eps1"];
    return !s["relative_step"] ? 1e-30 : std::is_same_v<T, float> ? 0x1p-23 : 0x1p-52;
  }

  template <class T>
  struct Factoring {
    GradFactor<T> unscale;
    T least_mean;

    TORCHOPS_INLINE explicit Factoring(const Hyperparameters<Rule>& s)
        : unscale(s.call), least_mean(s["relative_step"] ? eps1<T>(s) : 0) {}

    template <class V>
    TORCHOPS_INLINE V row_factor(V statistic, V mean) const {
      return sqrt(select(mean < V(least_mean), V(least_mean), mean)) / sqrt(statistic);
    }

    template <class V>
    TORCHOPS_INLINE V column_factor(V statistic) const {
      return V(1) / sqrt(statistic);
    }
  };

  template <class T>
  struct Statistics : Factoring<T> {
    static constexpr Roles kWrites = 0;

    T kept, taken, added;

    TORCHOPS_INLINE Statistics(const Hyperparameters<Rule>& s, const TensorFacts& facts)
        : Factoring<T>(s), added(s["relative_step"] ? 0 : eps1<T>(s)) {
      const double share = ::pow(facts.step, s["beta2_decay"]);
      kept = 1 - share;
      taken = share;
    }

    template <class V>
    TORCHOPS_INLINE V advanced(V statistic, V mean_square) const {
      return V(kept) * statistic + V(taken) * (mean_square + V(added));
    }
  };

  // The gradient over the root of its variance.
  template <class T>
  struct Direction : Factoring<T> {
    using Real = T;
    static constexpr bool kFactored = true, kManyRegisters = true;

    T largest_factor;

    // The bound is finite in any case, so that a row without a gradient stays where it is.
    TORCHOPS_INLINE explicit Direction(const Hyperparameters<Rule>& s) : Factoring<T>(s) {
      const double least = std::is_same_v<T, float> ? 0x1p-126 : 0x1p-1022;
      largest_factor = 1 / (s["relative_step"] && eps1<T>(s) > least ? eps1<T>(s) : least);
    }

    template <class V>
    TORCHOPS_INLINE V direction(const Element<V>& e) const {
      return this->unscale(e.grad) *
             select(V(largest_factor) < e.factor, V(largest_factor), e.factor);
    }
  };

  template <class T>
  struct Measure : Direction<T> {
    static constexpr Roles kReads = kRoleSet<kWeight, kGrad>, kWrites = 0;
    static constexpr int kSums = 2;

    TORCHOPS_INLINE Measure(const Hyperparameters<Rule>& s, const TensorFacts&) : Direction<T>(s) {}

    template <class V>
    TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
      const V u = this->direction(e);
      terms[0] = e.weight * e.weight;
      terms[1] = u * u;
    }
  };

  // The step size.
  TORCHOPS_INLINE static double report(const Hyperparameters<Rule>& s, const Measured& measured) {
    const double limit = 1 / sqrt(measured.step);
    const double rate = s["relative_step"] && limit < s["lr"] ? limit : s["lr"];
    const double size = sqrt(measured.sums[0] / measured.numel);
    const double scale = !s["scale_parameter"] ? 1 : size > s["eps2"] ? size : s["eps2"];
    const double excess = sqrt(measured.sums[1] / measured.numel) / s["d"];
    return rate * scale / (excess > 1 ? excess : 1);
  }

  template <class T>
  struct Update : Direction<T> {
    static constexpr Roles kWrites = kMomentum ? kRoleSet<kWeight, kState0> : kRoleSet<kWeight>;
    static constexpr Roles kReads = kWrites | kRoleSet<kGrad>;
    static constexpr int kSums = 0;

    T step_size, shrink, beta1 = 0;

    TORCHOPS_INLINE Update(const Hyperparameters<Rule>& s, const TensorFacts& facts)
        : Direction<T>(s), step_size(facts.report), shrink(s["lr"] * s["weight_decay"]) {
      if constexpr (kMomentum) {
        beta1 = s["beta1"];
        step_size = facts.report * (1 - s["beta1"]);
      }
    }

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      V movement = V(step_size) * this->direction(e);
      if constexpr (kMomentum) movement = e.state[0] = V(beta1) * e.state[0] + movement;
      e.weight = e.weight - (V(shrink) * e.weight + movement);
    }
  };
};

constexpr Declaration declare_adafactor(const char* name, const char* op,
                                        const char* momentum = nullptr) {
  Declaration declared{.name = name, .op = op, .states = {{momentum}}};
  declared.two_passes = declared.factored = true;
  int count = 0;
  declared.inputs[count++] = scalar("lr", kRate);
  if (momentum) declared.inputs[count++] = scalar("beta1", kBeta);
  declared.inputs[count++] = scalar("beta2_decay", kNonPositive);
  declared.inputs[count++] = scalar("eps1", kNonNegative, "eps[0]");
  declared.inputs[count++] = scalar("eps2", kNonNegative, "eps[1]");
  declared.inputs[count++] = scalar("d", kPositive);
  declared.inputs[count++] = scalar("weight_decay", kNonNegative);
  declared.inputs[count++] = flag("scale_parameter", true);
  declared.inputs[count++] = flag("relative_step", true);
  declared.inputs[count++] = flag("default_eps1", false);
  return declared;
}

struct Adafactor : AdafactorPasses<Adafactor, false> {
  static constexpr Declaration kDeclaration = declare_adafactor("adafactor", "fused_adafactor_");
};

}  // namespace torchops
