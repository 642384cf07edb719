// A warp encodes one block of a state. See Note [Codes].
#pragma once

#include "ops/common/batch.h"
#include "ops/common/encodings.h"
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
template <bool kFine>
__device__ inline void encode_block(const Slot& slot, const RandomStream& random, int state,
                                    int64_t index, int count, bool as_word, uint64_t coarse) {
  const auto value = [&](int i) { return static_cast<int>(coarse >> 16 * i & 0xffff); };
  int largest = 0;
  TORCHOPS_UNROLL
  for (int i = 0; i < kCodesOfThread; ++i)
    largest = max(largest, static_cast<int16_t>(Codec::rank(value(i))));
  TORCHOPS_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  const Codec codec{slot.format.dtypes[kState0 + state] == DType::kInt8};
  const int scale = kFine ? FineCodec::scale(largest) : codec.scale(largest);
  if (index % kCodeBlock == 0) slot.scales[state][index / kCodeBlock] = scale;

  uint32_t codes = 0;
  TORCHOPS_UNROLL
  for (int i = 0; i < kCodesOfThread; ++i) {
    const auto draw = [&] { return random.draw<uint32_t>(index + i); };
    uint32_t code =
        kFine ? FineCodec::encode(value(i), scale, draw()) : codec.encode(value(i), scale);
    if (!kFine && codec.is_signed && Codec::is_below_range(value(i), scale)) {
      code |= Codec::rises(value(i), scale, draw());
    }
    codes |= code << 8 * i;
  }
  char* address = slot.data[kState0 + state] + index;
  if (as_word) return Access<kCodesOfThread>::write(address, &codes);
  TORCHOPS_KEEP_LOOP
  for (int i = 0; i < count; ++i, codes >>= 8) Access<1>::write(address + i, &codes);
}

}  // namespace torchops::cuda
