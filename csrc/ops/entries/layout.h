// Note [The packed step]
// Each tensor that an op takes costs time in Python, in the dispatcher and in a compiler's guards.
// So `_packed_step_` takes no state tensors, only the flat buffers that hold them, and two tables
// that say where each array lies and what each group's hyperparameters are. One call serves all
// groups. registration/python/gather.cpp writes the tables anew for every step, from the
// optimizer's own dicts, so they cannot go stale. They are never stored.
#pragma once

#include <cstdint>

#include "ops/common/dtype.h"

namespace torchops {

// It has its parameter's sizes and strides, unless it is a step count or scales.
struct PackedArray {
  int32_t pack = -1;   // -1 if there is no such array
  int32_t dtype = 0;   // a DType
  int64_t offset = 0;  // in bytes
};

// `layout` has one for each parameter.
struct PackedRow {
  int32_t group = -1;           // -1 if it has no gradient, and is left alone
  int32_t number = 0;           // among the parameters of all groups
  int32_t rounding_stream = 0;  // the high half of its rounding key
  int32_t stochastic = 0;
  PackedArray step, master, states[kMaxStates], scales[kMaxStates];
};

// `settings` has one for each group.
struct PackedSettings {
  double inputs[kMaxInputs] = {};  // a NaN stands for the next tensor of `scalars`
  double maximize = 0;
};

}  // namespace torchops
