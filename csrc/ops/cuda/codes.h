// Neighbouring threads encode one block of a state. See Note [Codes].
#pragma once

#include "ops/common/encodings.h"
#include "ops/common/slots.h"
#include "ops/cuda/access.h"

namespace torchops::cuda {

inline constexpr int kCodesOfThread = kCodeBlock / kWarpSize;

// Whether each operand of single bytes can move a word at a time.
__device__ inline bool has_aligned_bytes(const Slot& slot) {
  uintptr_t addresses = 0;
  TORCHOPS_UNROLL
  for (int role = kState0; role < kRoleCount; ++role) {
    if (size_of(slot.format.dtypes[role]) == 1)
      addresses |= reinterpret_cast<uintptr_t>(slot.data[role]);
  }
  return addresses % kCodesOfThread == 0;
}

// The whole warp must call it. A thread has `count` values from `index` on, in 16 bits each, and
// zeros behind them. Every thread has read the old scale by the time that it comes to a shuffle.
template <int kLanes>
__device__ __forceinline__ void encode_block(const Slot& slot, const RandomBits& random, int state,
                                             CoarseCodec codec, bool is_fine, uint64_t index,
                                             int count, bool at_once,
                                             const Lanes<uint32_t, kLanes>& coarse) {
  const auto value = [&](int i) { return static_cast<int>(coarse.lanes[i]); };
  int largest = 0;
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i)
    largest = max(largest, static_cast<int16_t>(CoarseCodec::rank(value(i))));
  TORCHOPS_UNROLL
  for (int distance = kCodeBlock / kLanes / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  const int scale = is_fine ? FineCodec::scale(largest) : codec.scale(largest);
  if (index % kCodeBlock == 0) slot.scales[state][index / kCodeBlock] = scale;

  Lanes<uint32_t, kLanes> codes;
  bool any_below_range = false;
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    codes.lanes[i] = is_fine ? FineCodec::encode(value(i), scale, random.draw(index + i))
                             : codec.encode(value(i), scale);
    any_below_range |= CoarseCodec::is_below_range(value(i), scale);
  }
  if (!is_fine && codec.is_signed && any_below_range) {
    TORCHOPS_UNROLL
    for (int i = 0; i < kLanes; ++i)
      codes.lanes[i] |= CoarseCodec::rises(value(i), scale, random.draw(index + i));
  }
  char* address = slot.data[kState0 + state] + index;
  if (at_once) return write_low_bytes(address, codes);
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) Access<1>::write(address + i, &codes.lanes[i]);
  }
}

}  // namespace torchops::cuda
