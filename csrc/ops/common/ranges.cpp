#include "ops/common/ranges.h"

#include <cmath>

#include "ops/common/step_inputs.h"

namespace torchops {
namespace {

// What was expected, or null if the value is in range.
const char* violation(double value, Range range) {
  switch (range) {
    case Range::kAny:
      return nullptr;
    case Range::kRate:
      return violation(effective_rate(value), Range::kNonNegative);
    case Range::kNonNegative:
      return value >= 0 && std::isfinite(value) ? nullptr : "a finite number >= 0";
    case Range::kPositive:
      return value > 0 && std::isfinite(value) ? nullptr : "a finite number > 0";
    case Range::kBound:
      return value >= 0 ? nullptr : "a number >= 0";
    case Range::kBeta:
      return value >= 0 && value < 1 ? nullptr : "a number in [0, 1)";
    case Range::kStep:
      return value >= 1 ? nullptr : "an integer >= 1";
    case Range::kSwitch:
      return value == 0 || value == 1 ? nullptr : "0 or 1";
  }
  return nullptr;
}

}  // namespace

double checked(const char* op, ArgumentName argument, double value, Range range) {
  if (const char* expected = violation(value, range)) {
    refuse(op, argument, expected, number_text(value));
  }
  return value;
}

}  // namespace torchops
