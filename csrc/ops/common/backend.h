#pragma once

#include "ops/common/slots.h"
#include "ops/common/step_inputs.h"

namespace torchops {

// A rule with two passes can also take them one at a time.
enum class Passes { kWhole, kMeasure, kFinish };

// What a device must provide. Arguments are checked; a workload has at least one slot, but any slot
// may be empty. A skipped call changes nothing, and gives sums of 0 and reports of 1.
class Backend {
 public:
  virtual ~Backend() = default;

  // Runs the rule that `groups` name. Moving the weights adds 1 to every Slot::step. `sums` has
  // two entries for each Slot::number, from kMeasure and for kFinish. `reports` has one, for a rule
  // with two passes, or is absent.
  virtual void step(const Workload& workload, GroupInputs groups, Passes passes = Passes::kWhole,
                    Array sums = {}, Array reports = {}) = 0;

  // Encodes or decodes, and advances no count. See conversions.h.
  virtual void convert(const Workload& workload) = 0;

  // The L2 norm of all gradients together, divided by grad_scale.
  virtual void grad_norm(const Workload& workload, Scalar grad_scale, Array norm) = 0;

  // Whether the rule's probe, if any, sums to 0. The one call that waits for the device.
  virtual bool passes_probe(const Workload& workload, const StepInputs& inputs) = 0;
};

}  // namespace torchops
