// The scalars of one call. Those in device memory are read by the kernel, so the host never waits.
#pragma once

#include <cstdint>
#include <span>

#include "ops/common/rounding.h"
#include "ops/common/slots.h"

namespace torchops {

// A contiguous run of numbers where the back end runs. Only float32 and float64 can be set.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kNone;

  TORCHOPS_INLINE double get(int64_t i) const {
    switch (dtype) {
      case DType::kFloat32:
        return static_cast<const float*>(data)[i];
      case DType::kFloat64:
        return static_cast<const double*>(data)[i];
      case DType::kInt32:
        return static_cast<const int32_t*>(data)[i];
      case DType::kInt64:
        return static_cast<double>(static_cast<const int64_t*>(data)[i]);
      default:
        return static_cast<const uint8_t*>(data)[i];
    }
  }

  TORCHOPS_INLINE void set(int64_t i, double value) const {
    if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[i] = value;
    } else {
      static_cast<float*>(data)[i] = static_cast<float>(value);
    }
  }
};

// A number that the host knows, or the device address of one.
struct Scalar {
  double value = 0;
  Array on_device = {};

  TORCHOPS_INLINE double read() const { return on_device.data ? on_device.get(0) : value; }
};

// From 1 down to the smallest normal float32.
TORCHOPS_INLINE double shrink_for(double grad_scale) {
  if (!(grad_scale >= 2)) return 1;
  return ::ldexp(1.0, grad_scale < 0x1p126 ? -::ilogb(grad_scale) : -126);
}

// The norm of the unscaled gradients, from the sum that GradSquares gives.
TORCHOPS_INLINE double unscaled_norm(double shrunk_squares, double grad_scale) {
  return sqrt(shrunk_squares) / (grad_scale * shrink_for(grad_scale));
}

// A float32 count cannot grow by 1 beyond 2^24, and with a count that stands still the random bits
// would repeat. So from there it goes round and round through the floats of its octave.
TORCHOPS_INLINE float next_count(float count) {
  constexpr uint32_t kMantissa = 0x7fffff;
  const uint32_t bits = to_bits(count);
  return count < 0x1p24f ? count + 1 : from_bits((bits & ~kMantissa) | ((bits + 1) & kMantissa));
}

// Only a conversion may lack a key where it rounds, and then it rounds to nearest.
TORCHOPS_INLINE RandomBits random_bits_of(const Slot& slot, double step) {
  const Codecs& codecs = slot.format.codecs;
  if (slot.key == Key::kAbsent) {
    return RandomBits::to_nearest(slot.format.has_codes() ? codecs.states[0] : codecs.weight);
  }
  const uint64_t key = slot.rounding_key;
  return {slot.key == Key::kValue ? key : *reinterpret_cast<const uint64_t*>(key), step};
}

struct StepInputs {
  int rule = 0;
  Scalar inputs[kMaxInputs];  // as the rule declares them
  Scalar grad_scale = {1};
  Scalar found_inf;
  Scalar grad_norm;
  double max_grad_norm = 0;  // 0: no clipping
  double step = 1;           // for slots without a count of their own
  bool maximize = false;

  TORCHOPS_INLINE CallValues resolve() const {
    double factor = (maximize ? -1 : 1) / grad_scale.read();
    bool skip = found_inf.read() != 0;
    if (max_grad_norm > 0) {
      const double norm = grad_norm.read();
      const double clip = max_grad_norm / (norm + 1e-6);
      if (clip < 1) factor *= clip;
      skip = skip || norm - norm != 0;  // infinite or NaN
    }
    CallValues values{{}, factor, shrink_for(grad_scale.read()), skip};
    for (int i = 0; i < kMaxInputs; ++i) values.inputs[i] = inputs[i].read();
    if (double& lr = values.inputs[0]; kLowestRate <= lr && lr < 0) lr = 0;
    return values;
  }

  // The step that a slot is about to take. Counts advance only after the last pass.
  TORCHOPS_INLINE double step_of(const Slot& slot) const {
    return slot.step ? next_count(*slot.step) : step;
  }
};

// Those of each Slot::group. Only `inputs` and `maximize` differ among them.
using GroupInputs = std::span<const StepInputs>;

}  // namespace torchops
