// The loads and stores of one thread, for run_rule.
#pragma once

#include <cstring>

#include "ops/common/element.h"
#include "ops/cuda/access.h"
#include "ops/cuda/convert.h"
#include "ops/cuda/plan.h"

namespace torchops::cuda {

// Where an element lies in each operand, counted in elements.
struct Offsets {
  int64_t of[kRoleCount];

  TORCHOPS_INLINE explicit Offsets(int64_t index) {
    TORCHOPS_UNROLL
    for (int role = 0; role < kRoleCount; ++role) of[role] = index;
  }

  // Walk::offset for all operands at once, as a GPU divides slowly.
  TORCHOPS_INLINE Offsets(const Walk& walk, uint64_t index) : Offsets(0) {
    TORCHOPS_KEEP_LOOP
    for (int d = 0; d < walk.rank; ++d) {
      const uint64_t size = walk.sizes[d], outer = index < size ? 0 : index / size;
      const auto inner = static_cast<int64_t>(index - outer * size);
      TORCHOPS_UNROLL
      for (int role = 0; role < kRoleCount; ++role) of[role] += inner * walk.strides[role][d];
      index = outer;
    }
  }
};

// The same format, with constants for all that the width implies, so that their tests fold away.
template <Width kWidth>
TORCHOPS_INLINE Format folded(Format format) {
  if constexpr (kWidth != kMixed) format.has_master = false;
  if constexpr (kWidth == k16Bit || kWidth == k32Bit) format.dtypes[kCopy] = DType::kNone;
  if constexpr (kWidth == k32Bit) format.stochastic = false;
  return format;
}

// kLanes neighbouring elements of each operand of a slot. fetch() starts all loads before anything
// looks at their bits, so that they wait for memory side by side.
template <Width kWidth, int kLanes>
class Memory {
 public:
  using T = RealOf<kWidth>;
  using Value = Pack<T, kLanes>;

  // `index` is the number of the first element. See Note [Element order].
  template <class Rule>
  TORCHOPS_INLINE void fetch(const Slot& slot, const RandomStream& random, int64_t index,
                             const Offsets& offsets) {
    format_ = folded<kWidth>(slot.format);
    const Roles loaded = loaded_roles<Rule>(format_), stored = stored_roles<Rule>(format_);
    TORCHOPS_UNROLL
    for (int number = 0; number < kRoleCount; ++number) {
      const auto role = static_cast<Role>(number);
      if (!contains(loaded | stored, role)) continue;
      const int width = is_narrow(role) ? 2 : sizeof(T);
      starts_[role] = slot.data[role];
      addresses_[role] = slot.data[role] + offsets.of[role] * width;
      if (!contains(loaded, role)) continue;
      if (is_narrow(role)) {
        Narrow(starts_[role]).read(addresses_[role], words_[role]);
      } else if constexpr (kMayBeWide) {
        Wide(starts_[role]).read(addresses_[role], words_[role]);
      }
    }
    // Once, not for each operand that is rounded.
    if (kMayBeNarrow && Rule::kWrites != 0 && format_.stochastic) {
      draw_ = random.draw(counting_from<kLanes>(static_cast<uint32_t>(index)));
    }
  }

  TORCHOPS_INLINE const Format& format() const { return format_; }

  TORCHOPS_INLINE Pack<uint32_t, kLanes> draw() const { return draw_; }

  TORCHOPS_INLINE Value load(Role role) const {
    if constexpr (kMayBeNarrow) {
      if (is_narrow(role)) return widen(format_.dtypes[role], split_words(role));
    }
    Value value(0);
    if constexpr (kMayBeWide) memcpy(value.lanes, words_[role], sizeof value.lanes);
    return value;
  }

  TORCHOPS_INLINE void store(Role role, Value value) const {
    uint32_t words[4] = {};
    if constexpr (kMayBeNarrow) {
      if (is_narrow(role)) {
        const Shorts<kLanes> shorts = narrow(format_.dtypes[role], value);
        TORCHOPS_UNROLL
        for (int i = 0; i < kLanes; ++i) words[i / 2] |= shorts.lanes[i] << (i % 2 * 16);
        Narrow(starts_[role]).write(addresses_[role], words);
        return;
      }
    }
    if constexpr (kMayBeWide) {
      memcpy(words, value.lanes, sizeof value.lanes);
      Wide(starts_[role]).write(addresses_[role], words);
    }
  }

  TORCHOPS_INLINE Value nearest([[maybe_unused]] DType dtype, Value value) const {
    if constexpr (kMayBeNarrow) {
      if (!kMayBeWide || is_16_bit(dtype)) return widen(dtype, narrow(dtype, value));
    }
    return value;
  }

 private:
  static constexpr bool kMayBeNarrow = kWidth == k16Bit || kWidth == kMixed;
  static constexpr bool kMayBeWide = kWidth != k16Bit;

  using Narrow = PackBytes<2, kLanes>;
  using Wide = PackBytes<sizeof(T), kLanes>;

  TORCHOPS_INLINE bool is_narrow(Role role) const {
    return kWidth == kMixed ? is_16_bit(format_.dtypes[role]) : kMayBeNarrow;
  }

  TORCHOPS_INLINE Shorts<kLanes> split_words(Role role) const {
    const Narrow bytes(starts_[role]);
    TORCHOPS_RETURN_LANES(uint32_t, (bytes.word(words_[role], i / 2) >> (i % 2 * 16)) & 0xffffu);
  }

  Format format_;
  const char* starts_[kRoleCount] = {};
  char* addresses_[kRoleCount] = {};
  uint32_t words_[kRoleCount][kRawWords] = {};
  Pack<uint32_t, kLanes> draw_{0};
};

}  // namespace torchops::cuda
