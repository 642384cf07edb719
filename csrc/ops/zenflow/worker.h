// The worker's loop: one step over every group for each command.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "ops/zenflow/control.h"
#include "ops/zenflow/pinned_threads.h"

namespace torchops::zenflow {

struct Operand {
  std::string name;
  int64_t index;
  uintptr_t address;
  DType dtype;
  std::vector<int64_t> strides;
};

// One parameter with its gradient, moments and copy. Shapes and dtypes have been checked.
struct Member {
  std::vector<int64_t> sizes;
  std::array<std::optional<Operand>, kRoleCount> operands;
  bool has_master = false;
  bool stochastic = false;
  uint64_t rounding_key = 0;
  uintptr_t step = 0;             // of a float32 count of its own; 0 takes the command's step
  uintptr_t wanted = 0;           // of a byte that says whether to step it this time; 0 is always
  std::vector<uintptr_t> scales;  // of each state, if they are codes; then all is contiguous
};

// The tensors that a command for one slot steps: for each group, its members.
using Groups = std::vector<std::vector<Member>>;

// Values that replace what commands say for the inputs of these names.
using FixedInputs = std::map<std::string, double>;

// Runs commands until told to exit or the trainer dies. A failure is thrown here and recorded for
// the trainer.
void serve(Control& control, PinnedThreads& threads, const std::array<Groups, 2>& slots,
           const FixedInputs& fixed, const Interrupt& interrupt);

}  // namespace torchops::zenflow
