// The worker's loop: one step over every group for each command.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "ops/entries/call.h"
#include "ops/zenflow/control.h"
#include "ops/zenflow/pinned_threads.h"

namespace torchops::zenflow {

// The tensors of one group, which a call has checked.
struct Group {
  const Call* call;
  const uint8_t* wanted;  // for each slot, whether to step it this time; null is always
};

// Those that a command for one slot steps.
using Groups = std::vector<Group>;

// Values that replace what commands say for the inputs of these names.
using FixedInputs = std::map<std::string, double>;

// Runs commands until told to exit or the trainer dies. A failure is thrown here and recorded for
// the trainer.
void serve(Control& control, PinnedThreads& threads, const std::array<Groups, 2>& slots,
           const FixedInputs& fixed, const Interrupt& interrupt);

}  // namespace torchops::zenflow
