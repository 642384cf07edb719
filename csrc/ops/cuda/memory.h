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
  if constexpr (is_fixed(kWidth)) return fixed_format(kWidth);
  if constexpr (kWidth != kMixed && kWidth != kEncoded) format.codecs.weight = Codec::kFloats;
  if constexpr (kWidth == k16Bit || kWidth == k32Bit) format.dtypes[kCopy] = DType::kNone;
  if constexpr (kWidth == k32Bit) format.codecs.stochastic = Stochastic::kOff;
  return format;
}

// kLanes neighbouring elements of each operand of a slot. fetch() starts all loads before anything
// looks at their bits, so that they wait for memory side by side.
template <Width kWidth, int kLanes>
class Memory {
 public:
  using T = RealOf<kWidth>;
  using Value = Lanes<T, kLanes>;
  using Bits = Lanes<uint32_t, kLanes>;
  static constexpr bool kMayEncode = kWidth >= kEncoded;

  // `index` is the number of the first element. See Note [Element order].
  template <class Rule>
  TORCHOPS_INLINE void fetch(const Slot& slot, const RandomBits& random, int64_t index,
                             const Offsets& offsets) {
    format_ = folded<kWidth>(slot.format);
    has_fine_codes_ = HasFineCodes<Rule>;
    const Roles loaded = loaded_roles<Rule>(format_), stored = stored_roles<Rule>(format_);
    TORCHOPS_UNROLL
    for (int number = 0; number < kRoleCount; ++number) {
      const auto role = static_cast<Role>(number);
      if (!contains(loaded | stored, role)) continue;
      const int width = is_byte(role) ? 1 : is_narrow(role) ? 2 : sizeof(T);
      starts_[role] = slot.data[role];
      addresses_[role] = slot.data[role] + offsets.of[role] * width;
      if (!contains(loaded, role)) continue;
      if (is_byte(role)) {
        if constexpr (kMayEncode) Access<kLanes>::read(addresses_[role], words_[role]);
        if (is_state(role))
          scales_[role - kState0] = slot.scales[role - kState0][uint64_t(index) / kCodeBlock];
      } else if (is_narrow(role)) {
        Narrow(starts_[role]).read(addresses_[role], words_[role]);
      } else if constexpr (kMayBeWide) {
        Wide(starts_[role]).read(addresses_[role], words_[role]);
      }
    }
    // Once, not for each operand that is rounded.
    if (kMayBeNarrow && Rule::kWrites != 0 && (kMayEncode || format_.draws())) {
      draw_ = random.draw(index, counting_from<kLanes>(0));
    }
  }

  TORCHOPS_INLINE void fetch_factors(const Factors& factors, int64_t index) {
    FactorCursor<T> cursor(factors, index);
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i, cursor.advance(1)) {
      factor_.lanes[i] = cursor.row_factor() * *cursor.column_factors();
    }
  }

  TORCHOPS_INLINE Value factor() const { return factor_; }

  TORCHOPS_INLINE const Format& format() const { return format_; }

  TORCHOPS_INLINE Bits draw() const { return draw_; }

  TORCHOPS_INLINE Value load(Role role) const {
    if constexpr (kMayEncode) {
      if (format_.is_code(role)) {
        const auto codec = CoarseCodec::of(format_.codec_of(role));
        const int scale = scales_[role - kState0];
        const auto bits = [&](uint8_t code) {
          if (has_fine_codes_) return FineCodec::decode(code, scale);
          return uint32_t(codec.decode<true, int>(codec.is_signed ? int8_t(code) : code, scale))
                 << 16;
        };
        TORCHOPS_RETURN_LANES(float, torchops::from_bits(bits(byte_of(role, i))));
      }
    }
    if constexpr (kMayBeNarrow) {
      if (is_narrow(role)) return widen(format_.dtypes[role], split_words(role));
    }
    Value value(0);
    if constexpr (kMayBeWide) memcpy(value.lanes, words_[role], sizeof value.lanes);
    return value;
  }

  TORCHOPS_INLINE void store(Role role, Value value) const {
    if constexpr (kMayBeNarrow) {
      if (is_narrow(role)) return store_shorts(role, narrow(format_.dtypes[role], value));
    }
    if constexpr (kMayBeWide) {
      uint32_t words[4] = {};
      memcpy(words, value.lanes, sizeof value.lanes);
      Wide(starts_[role]).write(addresses_[role], words);
    }
  }

  // A state stays here until the warp knows its block's scale.
  TORCHOPS_INLINE void store_high(Role role, Bits bits) {
    if (role == kWeight) return store_shorts(role, bits >> 16);
    coarse_[role - kState0] = bits >> 16;
  }

  TORCHOPS_INLINE const Shorts<kLanes>& coarse(int state) const { return coarse_[state]; }

  TORCHOPS_INLINE Bits load_extra() const {
    if (is_byte(kExtra)) {
      TORCHOPS_RETURN_LANES(uint32_t, static_cast<int8_t>(byte_of(kExtra, i)) * 256);
    }
    const Shorts<kLanes> shorts = split_words(kExtra);
    TORCHOPS_RETURN_LANES(uint32_t, static_cast<int16_t>(shorts.lanes[i]));
  }

  TORCHOPS_INLINE void store_extra(Bits bits) const {
    if (!is_byte(kExtra)) return store_shorts(kExtra, bits & Bits(0xffff));
    write_low_bytes(addresses_[kExtra], bits >> 8);
  }

  TORCHOPS_INLINE Value nearest([[maybe_unused]] DType dtype, Value value) const {
    if constexpr (kMayBeNarrow) {
      if (!kMayBeWide || is_16_bit(dtype)) return widen(dtype, narrow(dtype, value));
    }
    return value;
  }

 private:
  static constexpr bool kMayBeNarrow = kWidth == k16Bit || kWidth == kMixed || kMayEncode;
  static constexpr bool kMayBeWide = kWidth != k16Bit && !is_fixed(kWidth);
  static constexpr bool kIsAligned = kLanes == 1 || is_fixed(kWidth);

  using Narrow = LaneBytes<2, kLanes, kIsAligned>;
  using Wide = LaneBytes<sizeof(T), kLanes, kIsAligned>;

  TORCHOPS_INLINE bool is_narrow(Role role) const {
    if (kMayEncode) return size_of(format_.dtypes[role]) == 2;
    return kWidth == kMixed ? is_16_bit(format_.dtypes[role]) : kMayBeNarrow;
  }

  TORCHOPS_INLINE bool is_byte(Role role) const {
    return kMayEncode && role >= kState0 && size_of(format_.dtypes[role]) == 1;
  }

  TORCHOPS_INLINE uint8_t byte_of(Role role, int lane) const {
    return words_[role][lane / 4] >> 8 * (lane % 4);
  }

  TORCHOPS_INLINE void store_shorts(Role role, Shorts<kLanes> shorts) const {
    uint32_t words[4] = {};
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) words[i / 2] |= shorts.lanes[i] << (i % 2 * 16);
    Narrow(starts_[role]).write(addresses_[role], words);
  }

  TORCHOPS_INLINE Shorts<kLanes> split_words(Role role) const {
    const Narrow bytes(starts_[role]);
    TORCHOPS_RETURN_LANES(uint32_t, (bytes.word(words_[role], i / 2) >> (i % 2 * 16)) & 0xffffu);
  }

  Format format_;
  bool has_fine_codes_ = false;
  const char* starts_[kRoleCount] = {};
  char* addresses_[kRoleCount] = {};
  uint32_t words_[kRoleCount][kRawWords] = {};
  Bits draw_{0};
  Value factor_{1};
  int scales_[kMaxStates] = {};
  Shorts<kLanes> coarse_[kMaxStates] = {};
};

}  // namespace torchops::cuda
