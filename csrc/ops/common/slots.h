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
  int16_t rank;
  // The weight and the gradient alone are strided, and alike, and 32 bits hold their offsets.
  int16_t has_shared_offsets;
  Roles strided;                          // the others are plain arrays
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

// Which 16-bit weights and states are rounded stochastically. The rules' own ops leave float16 out.
enum class Stochastic : uint8_t { kOff, kBFloat16, kAll16Bit };

// What a call says of how a parameter is stored.
struct Codecs {
  Codec weight = Codec::kFloats, states[kMaxStates] = {};
  Stochastic stochastic = Stochastic::kOff;
};

// The same, with the dtype of each operand. Either all are float64 or none is.
struct Format {
  DType dtypes[kRoleCount] = {};
  Codecs codecs;

  TORCHOPS_INLINE bool is_double() const { return dtypes[kGrad] == DType::kFloat64; }

  // Then kWeight is the master, and kCopy is its parameter.
  TORCHOPS_INLINE constexpr bool has_master() const { return codecs.weight == Codec::kMaster; }
  TORCHOPS_INLINE constexpr bool has_extra_bits() const { return is_extra_bits(codecs.weight); }
  TORCHOPS_INLINE constexpr Codec codec_of(Role state) const {
    return codecs.states[state - kState0];
  }

  TORCHOPS_INLINE constexpr bool is_code(Role role) const {
    return is_state(role) && codec_of(role) != Codec::kFloats;
  }

  TORCHOPS_INLINE constexpr bool has_codes() const {
    return is_code(kState0) || is_code(kState1) || is_code(kState2) || is_code(kState3);
  }

  TORCHOPS_INLINE constexpr bool rounds_at_random(DType dtype) const {
    return dtype == DType::kBFloat16
               ? codecs.stochastic != Stochastic::kOff
               : dtype == DType::kFloat16 && codecs.stochastic == Stochastic::kAll16Bit;
  }

  TORCHOPS_INLINE constexpr bool has_random_state() const {
    bool found = has_codes();
    for (int role = kState0; role < kCopy; ++role) found |= rounds_at_random(dtypes[role]);
    return found;
  }

  TORCHOPS_INLINE constexpr bool draws() const {
    return has_random_state() || rounds_at_random(dtypes[kWeight]) ||
           codecs.weight == Codec::kExtra8Bits;
  }
};

// With these codecs for its states. One that codes would drown is in bfloat16.
TORCHOPS_INLINE constexpr Format in_8_bits(Format format, StateCodecs codecs, Roles used) {
  for (int state = 0; state < kMaxStates; ++state) {
    const bool is_used = contains(used, Role(kState0 + state));
    const Codec codec = format.codecs.states[state] =
        is_used ? codec_in(codecs, state) : Codec::kFloats;
    format.dtypes[kState0 + state] = !is_used                  ? DType::kNone
                                     : codec == Codec::kFloats ? DType::kBFloat16
                                                               : dtype_of(codec);
    if (is_used && codec == Codec::kFloats) format.codecs.stochastic = Stochastic::kBFloat16;
  }
  return format;
}

// What Slot::rounding_key is.
enum class Key : uint8_t { kAbsent, kValue, kDeviceAddress };

// One parameter with its gradient and state. Only Call::add makes these.
struct Slot {
  char* data[kRoleCount] = {};
  uint8_t* scales[kMaxStates] = {};  // of codes
  int64_t numel = 0;
  float* step = nullptr;  // steps taken so far; null where the call gives one step for all
  uint64_t rounding_key = 0;
  int32_t walk = -1;   // index into Workload::walks, or -1 for plain arrays
  int32_t group = 0;   // whose StepInputs it gets
  int32_t number = 0;  // where its sums and its report go; it rises from slot to slot
  Format format;
  Key key = Key::kAbsent;
  uint8_t unused[6] = {};  // padding would differ from slot to slot, and take room in a Payload
};

struct Workload {
  std::vector<Slot> slots;
  std::vector<Walk> walks;
  std::vector<Factors> statistics;  // of a factored rule, by Slot::number
  int32_t device_index = -1;
};

}  // namespace torchops
