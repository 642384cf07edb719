#pragma once

#include "ops/common/backend.h"
#include "ops/cpu/threads.h"

namespace torchops::cpu {

// Needs no torch: a Batch can be filled in from plain addresses.
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Threads& threads) : threads_(threads) {}

  void step(const Batch& batch, GroupInputs groups, Part part = Part::kWhole, Array sums = {},
            Array reports = {}) override;
  void grad_norm(const Batch& batch, Scalar grad_scale, Array norm) override;
  bool passes_probe(const Batch& batch, const StepInputs& inputs) override;

 private:
  Threads& threads_;
};

}  // namespace torchops::cpu
