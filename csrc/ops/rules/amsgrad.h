// Adam that divides by the largest variance so far.
#pragma once

#include "ops/rules/adam.h"

namespace torchops {

struct Amsgrad {
  static constexpr Declaration kDeclaration =
      declare_like_adam("amsgrad", nullptr, "max_exp_avg_sq");

  template <class T>
  struct Update : AdamTerms<T> {
    static constexpr Roles kWrites = kRoleSet<kWeight, kState0, kState1, kState2>;
    static constexpr Roles kReads = kWrites | kRoleSet<kGrad>;
    static constexpr bool kManyRegisters = true;

    TORCHOPS_INLINE Update(const Hyperparameters<Amsgrad>& s, const TensorFacts& facts)
        : AdamTerms<T>(s, facts) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      this->moments.advance(e, this->gradient(e));
      e.state[2] = select(e.state[1] < e.state[2], e.state[2], e.state[1]);  // a NaN variance wins
      this->move(e, e.state[2]);
    }
  };
};

}  // namespace torchops
