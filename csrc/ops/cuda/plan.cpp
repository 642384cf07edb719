#include "ops/cuda/plan.h"

#include <algorithm>
#include <string>

#include "ops/common/view.h"

namespace torchops::cuda {
namespace {

Width width_of(const Format& format) {
  if (format.is_double()) return k64Bit;
  if (format.has_codes() || format.has_extra_bits()) return kEncoded;
  const bool narrow = std::ranges::any_of(format.dtypes, is_16_bit);
  const bool wide = std::ranges::count(format.dtypes, DType::kFloat32) > 0;
  if ((narrow && wide) || format.dtypes[kCopy] != DType::kNone) return kMixed;
  return narrow ? k16Bit : k32Bit;
}

}  // namespace

Plan::Plan(const Batch& batch) {
  std::vector<int32_t> numbers[kWidthCount];
  for (int32_t number = 0; const Slot& slot : batch.slots) {
    numbers[width_of(slot.format)].push_back(number++);
  }
  jobs.reserve(batch.slots.size());
  int64_t chunks = 0;
  for (int width = 0; width < kWidthCount; ++width) {
    for (const int32_t number : numbers[width]) {
      const Slot& slot = batch.slots[number];
      if (slot.numel > (kMaxBlocks - chunks) * kChunk) {
        refuse("CUDA kernels", {"tensors"},
               "at most " + std::to_string(kMaxBlocks * kChunk) + " elements in one call", "more");
      }
      jobs.push_back({slot, static_cast<int32_t>(chunks)});
      chunks += divide_up(slot.numel, kChunk);
    }
    first_chunks[width + 1] = static_cast<int32_t>(chunks);
  }
}

}  // namespace torchops::cuda
