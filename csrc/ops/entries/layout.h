// Note [The packed step]
// Each tensor that an op takes costs time in Python and in the dispatcher. So `_packed_step_` takes
// no state tensors, only the flat buffers that hold them, and two tables that say where each array
// lies and what each group's hyperparameters are. One call serves all groups.
// registration/python/gather.cpp writes the tables anew for every step, from the optimizer's own
// dicts, so they cannot go stale. They are never stored, and no graph holds this op.
#pragma once

#include <cstdint>

#include "ops/common/slots.h"

namespace torchops {

// A step count, a statistic and scales are contiguous. Any other has its parameter's sizes, and
// also its strides, unless there are codes: all arrays beside those are row-major.
struct PackedArray {
  int32_t pack = -1;   // -1 if there is no such array
  int32_t dtype = 0;   // a DType
  int64_t offset = 0;  // in bytes
};

inline constexpr int kMaxArrays = 2 * kMaxStates + 4;

// `layout` has one for each parameter.
struct PackedRow {
  int32_t group = 0;
  int32_t number = 0;  // among the parameters of all groups
  uint64_t rounding_key = 0;
  Codecs codecs;
  PackedArray arrays[kMaxArrays];  // in the order of NextArray
};

// `settings` has one for each group.
struct PackedSettings {
  double inputs[kMaxInputs] = {};  // a NaN stands for the next tensor of `hyperparameters`
  double maximize = 0;
};

}  // namespace torchops
