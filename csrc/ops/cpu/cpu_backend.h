#pragma once

#include "ops/common/backend.h"
#include "ops/cpu/threads.h"

namespace torchops::cpu {

// Needs no torch: a Workload can be filled in from plain addresses.
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Threads& threads) : threads_(threads) {}

  void step(const Workload& workload, GroupInputs groups, Passes passes = Passes::kWhole,
            Array sums = {}, Array reports = {}) override;
  void convert(const Workload& workload) override;
  void grad_norm(const Workload& workload, Scalar grad_scale, Array norm) override;
  bool passes_probe(const Workload& workload, const StepInputs& inputs) override;

 private:
  Threads& threads_;
};

}  // namespace torchops::cpu
