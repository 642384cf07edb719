// The kernel of every optimizer op: it checks, and hands the work to backend(). The CPU and the
// CUDA library each link their own copy of this, and their own backend().
#pragma once

#include <torch/csrc/stable/stableivalue_conversions.h>

#include "ops/common/backend.h"
#include "ops/entries/ops.h"

namespace torchops {

Backend& backend();

// Takes the op's arguments from the dispatcher's stack, and leaves its result there.
void run_op(const Op& op, StableIValue* stack);

}  // namespace torchops
