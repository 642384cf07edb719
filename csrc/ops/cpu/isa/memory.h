// The loads and stores of run_rule, for one Pair of a span.
#pragma once

#include <type_traits>

#include "ops/cpu/isa/codes.h"
#include "ops/cpu/isa/pair.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/shuffle.h"

namespace torchops::cpu {
namespace {

// Lanes hold the elements in order. Source::get(span) gives the format.
template <class T, class Source>
struct OrderedMemory {
  using Value = Pair<T>;
  using Half = Vector<T>;
  static constexpr bool kMayEncode = std::is_same_v<T, float>;

  const Span& span;
  int64_t index;
  DecodedBlock& decoded;
  const T* factors_of_tile = nullptr;

  TORCHOPS_INLINE static constexpr int element_in(int lane) { return lane; }

  TORCHOPS_INLINE Value factor() const {
    const T* first = factors_of_tile + (index & (kTile - 1));
    return {Half::load(first), Half::load(first + Half::kLanes)};
  }

  TORCHOPS_INLINE Format format() const { return Source::get(span); }

  TORCHOPS_INLINE Value load(Role role) const {
    if constexpr (std::is_same_v<T, float>) {
      const char *a = address(role, 2, 0), *b = address(role, 2, 1);
      if (is(role, DType::kBFloat16)) {
        return {widen_bf16(load_shorts(a)), widen_bf16(load_shorts(b))};
      }
      if (is(role, DType::kFloat16)) {
        return {widen_fp16(load_shorts(a)), widen_fp16(load_shorts(b))};
      }
    }
    return {Half::load(address(role, sizeof(T), 0)), Half::load(address(role, sizeof(T), 1))};
  }

  TORCHOPS_INLINE void store(Role role, Value value) const {
    if constexpr (std::is_same_v<T, float>) {
      const auto put = [&](Shorts a, Shorts b) __attribute__((always_inline)) {
        store_shorts(address(role, 2, 0), a);
        store_shorts(address(role, 2, 1), b);
      };
      if (is(role, DType::kBFloat16) && role != kCopy &&
          format().rounds_at_random(DType::kBFloat16)) {
        return put(high_halves(to_bits(value.a)), high_halves(to_bits(value.b)));  // it is rounded
      }
      if (is(role, DType::kBFloat16)) return put(narrow_bf16(value.a), narrow_bf16(value.b));
      if (is(role, DType::kFloat16)) return put(narrow_fp16(value.a), narrow_fp16(value.b));
    }
    value.a.store(address(role, sizeof(T), 0));
    value.b.store(address(role, sizeof(T), 1));
  }

  TORCHOPS_INLINE Value nearest([[maybe_unused]] DType dtype, Value value) const {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::kBFloat16) return {nearest_bf16(value.a), nearest_bf16(value.b)};
      if (dtype == DType::kFloat16) {
        return {widen_fp16(narrow_fp16(value.a)), widen_fp16(narrow_fp16(value.b))};
      }
    }
    return value;
  }

  TORCHOPS_INLINE Pair<uint32_t> draw() const {
    return span.random.draw(index, Pair<uint32_t>::lane_numbers());
  }

  TORCHOPS_INLINE void store_high(Role role, Pair<uint32_t> bits) const {
    store_shorts(address(role, 2, 0), high_halves(bits.a));
    store_shorts(address(role, 2, 1), high_halves(bits.b));
  }

  TORCHOPS_INLINE Pair<uint32_t> load_extra() const {
    Shorts both[2];
    if (is(kExtra, DType::kInt8)) {
      const Halves scaled = load_bytes(address(kExtra, 1, 0)) << 8;
      memcpy(both, &scaled, sizeof both);
    } else {
      memcpy(both, address(kExtra, 2, 0), sizeof both);
    }
    return {signed_high(to_bits(widen_bf16(both[0]))), signed_high(to_bits(widen_bf16(both[1])))};
  }

  TORCHOPS_INLINE void store_extra(Pair<uint32_t> bits) const {
    const Shorts both[] = {high_halves(Words::of(bits.a.raw << 16)),
                           high_halves(Words::of(bits.b.raw << 16))};
    if (is(kExtra, DType::kInt8)) {
      Halves scaled;
      memcpy(&scaled, both, sizeof both);
      store_bytes(address(kExtra, 1, 0), scaled >> 8 & 0xff);
    } else {
      memcpy(address(kExtra, 2, 0), both, sizeof both);
    }
  }

  TORCHOPS_INLINE bool is(Role role, DType dtype) const {
    return (format().is_code(role) ? DType::kBFloat16 : format().dtypes[role]) == dtype;
  }

  TORCHOPS_INLINE char* address(Role role, int width, int half) const {
    if (format().is_code(role)) return decoded.address(role, index + half * Half::kLanes);
    return span.data[role] + (index + half * Half::kLanes) * width;
  }
};

// For ZenFlow's float32 stale copy, which is only written, and next read by another process.
template <class Source>
struct StreamedCopyMemory : OrderedMemory<float, Source> {
  TORCHOPS_INLINE void store(Role role, Pair<float> value) const {
    if (role != kCopy) return OrderedMemory<float, Source>::store(role, value);
    stream(value.a, this->address(role, sizeof(float), 0));
    stream(value.b, this->address(role, sizeof(float), 1));
  }
};

// For spans of bfloat16, codes and 8 extra bits. The even elements go to one vector and the odd
// ones to the other, which takes a shift and a mask where keeping the order takes shuffles.
template <class Source>
struct EvenOddMemory {
  using Value = Pair<float>;
  static constexpr bool kMayEncode = true;
  static constexpr uint32_t kHigh = 0xffff0000;

  const Span& span;
  int64_t index;
  DecodedBlock& decoded;
  const float* factors_of_tile = nullptr;

  TORCHOPS_INLINE static constexpr int element_in(int lane) {
    return lane % Words::kLanes * 2 + lane / Words::kLanes;
  }

  template <int kParity>
  struct EverySecond {
    static constexpr int of(int lane) { return 2 * lane + kParity; }
  };

  TORCHOPS_INLINE Value factor() const {
    const float* first = factors_of_tile + (index & (kTile - 1));
    const auto a = Words::load(first).raw, b = Words::load(first + Words::kLanes).raw;
    return {from_bits(Words::of(shuffled<EverySecond<0>>(a, b))),
            from_bits(Words::of(shuffled<EverySecond<1>>(a, b)))};
  }

  TORCHOPS_INLINE Format format() const { return Source::get(span); }

  TORCHOPS_INLINE Value load(Role role) const {
    const Words both = Words::load(address(role));
    return {from_bits(Words::of(both.raw << 16)), from_bits(both & Words(kHigh))};
  }

  TORCHOPS_INLINE void store(Role role, Value value) const {
    store_high(role, {rounded(value.a), rounded(value.b)});
  }

  TORCHOPS_INLINE void store_high(Role role, Pair<uint32_t> bits) const {
    high_halves_in_turn(bits.a, bits.b).store(address(role));
  }

  TORCHOPS_INLINE Pair<uint32_t> load_extra() const {
    const Halves both = load_signed_bytes(span.data[kExtra] + index);
    return {times_256<0>(both), times_256<1>(both)};
  }

  TORCHOPS_INLINE void store_extra(Pair<uint32_t> bits) const {
    store_second_bytes_in_turn(span.data[kExtra] + index, bits.a, bits.b);
  }

  TORCHOPS_INLINE char* address(Role role) const {
    return format().is_code(role) ? decoded.address(role, index) : span.data[role] + index * 2;
  }

  TORCHOPS_INLINE Value nearest(DType, Value value) const {
    return {from_bits(rounded(value.a) & Words(kHigh)), from_bits(rounded(value.b) & Words(kHigh))};
  }

  TORCHOPS_INLINE Pair<uint32_t> draw() const {
    const Words even = Words::lane_numbers() * Words(2);
    return span.random.draw(index, Pair<uint32_t>(even, even + Words(1)));
  }

  // Stochastic rounding has been applied by now. NaN needs no care: one that comes of bfloat16
  // operands has a low half of zeros, so nothing carries.
  TORCHOPS_INLINE Words rounded(Floats x) const {
    return format().rounds_at_random(DType::kBFloat16) ? to_bits(x) : carry_number_to_bf16(x);
  }
};

}  // namespace
}  // namespace torchops::cpu
