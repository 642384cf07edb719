// The valid values of scalar arguments. Python gets these through the bindings.
#pragma once

#include <cmath>
#include <limits>

namespace torchops {

// A closed interval.
struct Range {
  const char* text;
  double low, high;
  bool whole = false;

  bool contains(double value) const {
    if (std::isnan(value)) return std::isinf(low);
    return low <= value && value <= high && (!whole || value == std::floor(value));
  }
};

inline constexpr double kLargest = std::numeric_limits<double>::max();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A schedule that ends at 0 can miss it by a rounding error, as torch's LinearLR does.
inline constexpr double kLowestRate = -1e-12;

inline constexpr Range kAny{"a number", -kInfinity, kInfinity};  // and NaN
inline constexpr Range kNonNegative{"a finite number >= 0", 0, kLargest};
inline constexpr Range kNonPositive{"a finite number <= 0", -kLargest, 0};
inline constexpr Range kRate{kNonNegative.text, kLowestRate, kLargest};
inline constexpr Range kPositive{"a finite number > 0", std::numeric_limits<double>::denorm_min(),
                                 kLargest};
inline constexpr Range kBound{"a number >= 0", 0, kInfinity};
inline constexpr Range kBeta{"a number in [0, 1)", 0, 1 - 0x1p-53};
inline constexpr Range kShare{"a number in [0, 1]", 0, 1};
inline constexpr Range kFinite{"a finite number", -kLargest, kLargest};
inline constexpr Range kStep{"an integer >= 1", 1, kLargest, true};
inline constexpr Range kSwitch{"0 or 1", 0, 1, true};

}  // namespace torchops
