// The valid values of each scalar argument. meta/checks.py has the same table.
#pragma once

#include "ops/common/view.h"

namespace torchops {

enum class Range {
  kAny,
  kNonNegative,  // finite
  kRate,         // the same, and down to kLowestRate
  kPositive,     // finite
  kBound,        // non-negative, infinity included
  kBeta,
  kStep,
  kSwitch,
};

// Returns the value, or throws.
double checked(const char* op, ArgumentName argument, double value, Range range);

}  // namespace torchops
