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

// Of the weight and the gradient, under a Walk that has_shared_offsets.
TORCHOPS_INLINE uint32_t shared_offset(const Walk& walk, uint32_t index) {
  uint32_t offset = 0;
  TORCHOPS_KEEP_LOOP
  for (int d = 0; d < walk.rank - 1; ++d) {
    const uint32_t size = walk.sizes[d], outer = index / size;
    offset += (index - outer * size) * uint32_t(walk.strides[kGrad][d]);
    index = outer;
  }
  return offset + index * uint32_t(walk.strides[kGrad][walk.rank - 1]);
}

// The same for neighbouring elements, which mostly takes no more divisions than one does.
template <int kLanes>
TORCHOPS_INLINE Lanes<uint32_t, kLanes> shared_offsets(const Walk& walk, uint32_t index) {
  const uint32_t length = walk.sizes[0], lines = walk.rank > 1 ? walk.sizes[1] : 1;
  const uint32_t stride = walk.strides[kGrad][0], line_stride = walk.strides[kGrad][1];
  uint32_t along = index % length, line = index / length % lines;
  Lanes<uint32_t, kLanes> offsets;
  offsets.lanes[0] = shared_offset(walk, index);
  TORCHOPS_UNROLL
  for (int i = 1; i < kLanes; ++i) {
    const bool wraps = ++along == length;
    offsets.lanes[i] =
        offsets.lanes[i - 1] + (wraps ? line_stride - (length - 1) * stride : stride);
    if (wraps) along = 0;
    if (wraps && ++line == lines) {
      line = 0;
      offsets.lanes[i] = shared_offset(walk, index + i);
    }
  }
  return offsets;
}

// The same format, with constants for all that the width implies, so that their tests fold away.
template <Width kWidth, class Rule>
TORCHOPS_INLINE Format folded(Format format) {
  if constexpr (is_fixed(kWidth)) return fixed_format(kWidth, kCodecsOf<Rule>, Rule::kReads);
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

  // `index` is the number of the first element. See Note [Element order]. With a `gathered` walk,
  // the weight and the gradient move lane by lane, and only the other operands are at `offsets`.
  template <class Rule>
  TORCHOPS_INLINE void fetch(const Slot& slot, const RandomBits& random, int64_t index,
                             const Offsets& offsets, const Walk* gathered) {
    format_ = folded<kWidth, Rule>(slot.format);
    codecs_ = kCodecsOf<Rule>;
    is_gathered_ = gathered != nullptr;
    if (gathered) lane_offsets_ = shared_offsets<kLanes>(*gathered, index);
    const Roles loaded = loaded_roles<Rule>(format_), stored = stored_roles<Rule>(format_);
    TORCHOPS_UNROLL
    for (int number = 0; number < kRoleCount; ++number) {
      const auto role = static_cast<Role>(number);
      if (!contains(loaded | stored, role)) continue;
      const int width = is_byte(role) ? 1 : is_narrow(role) ? 2 : sizeof(T);
      if (is_gathered(role)) {
        addresses_[role] = slot.data[role];
        if (contains(loaded, role)) gather(role);
        continue;
      }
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

  template <class Rule>
  TORCHOPS_INLINE void fetch_factors(const Rule& rule, const Factors& factors, int64_t index) {
    FactorCursor<T> cursor(factors, index);
    T of_row = 0;
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i, cursor.advance(1)) {
      if (i == 0 || cursor.starts_a_row()) of_row = cursor.row_factor(rule);
      factor_.lanes[i] = of_row * cursor.column_factor(rule, *cursor.column_values());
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
          if (codec_in(codecs_, role - kState0) == Codec::kFineCodes)
            return FineCodec::decode(code, scale);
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
      if (is_gathered(role)) return scatter<sizeof(T)>(role, words);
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

  TORCHOPS_INLINE bool is_gathered(Role role) const { return is_gathered_ && role <= kGrad; }

  // Leaves the words that an aligned access would.
  TORCHOPS_INLINE void gather(Role role) {
    uint32_t* words = words_[role];
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (is_narrow(role)) {
        uint32_t lane;
        Access<2>::read(address_of_lane<2>(role, i), &lane);
        words[i / 2] |= lane << (i % 2 * 16);
      } else if constexpr (kMayBeWide) {
        Access<sizeof(T)>::read(address_of_lane<sizeof(T)>(role, i), words + i * sizeof(T) / 4);
      }
    }
  }

  // Each lane starts a word.
  template <int kBytes>
  TORCHOPS_INLINE void scatter(Role role, const uint32_t* words) const {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      Access<kBytes>::write(address_of_lane<kBytes>(role, i), words + i * Access<kBytes>::kWords);
    }
  }

  template <int kBytes>
  TORCHOPS_INLINE char* address_of_lane(Role role, int lane) const {
    return addresses_[role] + uint64_t{lane_offsets_.lanes[lane]} * kBytes;
  }

  TORCHOPS_INLINE uint8_t byte_of(Role role, int lane) const {
    return words_[role][lane / 4] >> 8 * (lane % 4);
  }

  TORCHOPS_INLINE void store_shorts(Role role, Shorts<kLanes> shorts) const {
    if (is_gathered(role)) return scatter<2>(role, shorts.lanes);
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
  StateCodecs codecs_;
  bool is_gathered_ = false;
  Bits lane_offsets_{0};
  const char* starts_[kRoleCount] = {};
  char* addresses_[kRoleCount] = {};
  uint32_t words_[kRoleCount][kRawWords] = {};
  Bits draw_{0};
  Value factor_{1};
  int scales_[kMaxStates] = {};
  Shorts<kLanes> coarse_[kMaxStates] = {};
};

}  // namespace torchops::cuda
