// The inverse of Adam's step. Its one op has DeepSpeed's argument order.
#pragma once

#include "ops/rules/adam.h"

namespace torchops {

struct AdamRollback {
  static constexpr Declaration kDeclaration = declare_like_adam("adam_rollback", nullptr);

  // Sums to 0 if every value is finite and to NaN otherwise; large values cannot overflow it.
  template <class T>
  struct Measure {
    using Real = T;
    static constexpr Roles kReads = Adam::Update<T>::kReads;
    static constexpr Roles kWrites = 0;
    static constexpr int kSums = 1;

    TORCHOPS_INLINE Measure(const Hyperparameters<AdamRollback>&, const TensorFacts&) {}

    template <class V>
    TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
      terms[0] = e.weight * V(0) + e.grad * V(0) + e.state[0] * V(0) + e.state[1] * V(0);
    }
  };

  template <class T>
  struct Update : AdamTerms<T> {
    static constexpr Roles kReads = Adam::Update<T>::kReads;
    static constexpr Roles kWrites = Adam::Update<T>::kWrites;
    static constexpr bool kManyRegisters = true;

    bool first_step;

    TORCHOPS_INLINE Update(const Hyperparameters<AdamRollback>& s, const TensorFacts& facts)
        : AdamTerms<T>(s, facts), first_step(facts.step == 1) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      V &mean = e.state[0], &variance = e.state[1];
      e.weight = (e.weight + this->movement(mean, variance)) / V(1 - this->shrink);
      if (first_step) {
        // Rounding residue in the mean beside a zero variance would be divided by eps next step.
        mean = variance = V(0);
        return;
      }
      const Moments<T>& m = this->moments;
      const V grad = this->gradient(e);
      mean = (mean - V(m.rest1) * grad) / V(m.beta1);
      variance = (variance - V(m.rest2) * grad * grad) / V(m.beta2);
      variance = select(variance < V(0), V(0), variance);  // rounding can overshoot
    }
  };
};

}  // namespace torchops
