// The checked tensors of one call, as back ends see them: addresses, sizes and dtypes.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/common/dtype.h"
#include "ops/common/factors.h"

namespace torchops {

// The most dimensions that a walk may keep after merging neighbours.
inline constexpr int kMaxRank = 16;

// Note [Element order]
// Elements are numbered in the parameter's memory order. Tensors that are dense and laid out alike,
// channels_last ones too, are therefore plain arrays and need no Walk. With 8-bit state or a
// factored rule the order is row-major, so that no block or row depends on a layout.
struct Walk {
  int rank;
  int64_t sizes[kMaxRank];                // innermost first
  int64_t strides[kRoleCount][kMaxRank];  // in elements

  TORCHOPS_INLINE int64_t offset(Role role, int64_t index) const {
    int64_t offset = 0;
    for (int d = 0; d < rank; ++d) {
      offset += index % sizes[d] * strides[role][d];
      index /= sizes[d];
    }
    return offset;
  }
};

// Which 16-bit weights and states are rounded stochastically. The public ops leave float16 out.
enum class Stochastic : uint8_t { kOff, kBFloat16, kAll16Bit };

// How the operands of one parameter are stored. Either all are float64 or none is, and either all
// states are codes or none is.
struct Format {
  DType dtypes[kRoleCount] = {};
  bool has_master = false;  // kWeight is a master, and kCopy is its parameter
  Stochastic stochastic = Stochastic::kOff;

  TORCHOPS_INLINE bool is_double() const { return dtypes[kGrad] == DType::kFloat64; }
  TORCHOPS_INLINE constexpr bool has_codes() const { return holds_codes(dtypes[kState0]); }
  TORCHOPS_INLINE constexpr bool has_extra_bits() const { return holds_extra_bits(dtypes[kExtra]); }
  TORCHOPS_INLINE constexpr bool is_code(Role role) const { return is_state(role) && has_codes(); }

  TORCHOPS_INLINE constexpr bool rounds_at_random(DType dtype) const {
    return dtype == DType::kBFloat16
               ? stochastic != Stochastic::kOff
               : dtype == DType::kFloat16 && stochastic == Stochastic::kAll16Bit;
  }

  TORCHOPS_INLINE constexpr bool has_random_state() const {
    return has_codes() || rounds_at_random(dtypes[kState0]) || rounds_at_random(dtypes[kState1]) ||
           rounds_at_random(dtypes[kState2]);
  }

  TORCHOPS_INLINE constexpr bool draws() const {
    return has_random_state() || rounds_at_random(dtypes[kWeight]) ||
           dtypes[kExtra] == DType::kInt8;
  }
};

// One parameter with its gradient and state.
struct Slot {
  char* data[kRoleCount] = {};
  uint8_t* scales[kMaxStates] = {};  // of codes
  int64_t numel = 0;
  float* step = nullptr;  // steps taken so far; null where the call gives one step for all
  uint64_t rounding_key = 0;
  int32_t walk = -1;   // index into Batch::walks, or -1 for plain arrays
  int32_t group = 0;   // whose StepInputs it gets
  int32_t number = 0;  // where its sums and its report go; it rises from slot to slot
  Format format;
};

struct Batch {
  std::vector<Slot> slots;
  std::vector<Walk> walks;
  std::vector<Factors> statistics;  // of a factored rule, by Slot::number
  int32_t device_index = -1;
};

}  // namespace torchops
