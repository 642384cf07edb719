// Adafactor with a moving average of its updates, as transformers has it.
#pragma once

#include "ops/rules/adafactor.h"

namespace torchops {

struct AdafactorMomentum : AdafactorPasses<AdafactorMomentum, true> {
  static constexpr Declaration kDeclaration =
      declare_adafactor("adafactor_momentum", "fused_adafactor_momentum_", "exp_avg");
};

}  // namespace torchops
