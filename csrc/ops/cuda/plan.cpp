#include "ops/cuda/plan.h"

#include <algorithm>
#include <string>

#include "ops/common/rules.h"
#include "ops/common/view.h"

namespace torchops::cuda {
namespace {

bool fits_fixed(const Slot& slot, const Format& fixed, int lanes) {
  if (slot.walk >= 0 || slot.numel % (kWarpSize * lanes) != 0) return false;
  for (int role = 0; role < kRoleCount; ++role) {
    const DType dtype = slot.format.dtypes[role];
    const uintptr_t bytes = std::max(size_of(dtype), 1) * lanes;
    if (dtype != fixed.dtypes[role]) return false;
    if (reinterpret_cast<uintptr_t>(slot.data[role]) % bytes != 0) return false;
  }
  return !fixed.rounds_at_random(DType::kBFloat16) ||
         slot.format.rounds_at_random(DType::kBFloat16);
}

Width width_of(const Slot& slot, const Format& seven_bytes, const Format& six_bytes) {
  const Format& format = slot.format;
  if (format.is_double()) return k64Bit;
  if (format.has_extra_bits() && fits_fixed(slot, seven_bytes, lanes_of(kSevenBytes)))
    return kSevenBytes;
  if (format.has_codes() && fits_fixed(slot, six_bytes, lanes_of(kSixBytes))) return kSixBytes;
  if (format.has_codes() || format.has_extra_bits()) return kEncoded;
  const bool narrow = std::ranges::any_of(format.dtypes, is_16_bit);
  const bool wide = std::ranges::count(format.dtypes, DType::kFloat32) > 0;
  if ((narrow && wide) || format.dtypes[kCopy] != DType::kNone) return kMixed;
  return narrow ? k16Bit : k32Bit;
}

}  // namespace

Plan::Plan(const Workload& workload, int rule) {
  const Declaration& declared = declaration(rule);
  const Roles states = ((1u << declared.state_count()) - 1) << kState0;
  const Format seven_bytes = fixed_format(kSevenBytes, declared.codecs(), states);
  const Format six_bytes = fixed_format(kSixBytes, declared.codecs(), states);
  std::vector<int32_t> numbers[kWidthCount];
  for (int32_t number = 0; const Slot& slot : workload.slots) {
    numbers[width_of(slot, seven_bytes, six_bytes)].push_back(number++);
  }
  jobs.reserve(workload.slots.size());
  int64_t chunks = 0;
  for (int width = 0; width < kWidthCount; ++width) {
    for (const int32_t number : numbers[width]) {
      const Slot& slot = workload.slots[number];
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
