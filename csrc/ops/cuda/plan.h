// Cuts a workload into chunks, one for each block. A tensor's cuts depend on its size alone, so the
// order of every sum is the same on any GPU and at any address.
#pragma once

#include <type_traits>
#include <vector>

#include "ops/common/slots.h"
#include "ops/cuda/grid.h"

namespace torchops::cuda {

inline constexpr int kChunk = 8192;

// The widths of a slot's operands. Each has a kernel of its own, so that none pays for the
// registers and the tests of another. A copy or a master makes a slot below float64 kMixed, and
// codes or extra bits make it kEncoded. The last two are the usual cases of kEncoded, with the
// format fixed at compile time, aligned arrays, and no tail.
enum Width : int { k16Bit, k32Bit, kMixed, k64Bit, kEncoded, kSevenBytes, kSixBytes, kWidthCount };

TORCHOPS_INLINE constexpr bool is_fixed(Width width) { return width > kEncoded; }

// `used` has the states that matter.
TORCHOPS_INLINE constexpr Format fixed_format(Width width, StateCodecs codecs, Roles used) {
  Format format{{DType::kBFloat16, DType::kBFloat16}, {}};
  if (width == kSevenBytes) {
    format.dtypes[kExtra] = DType::kInt8;
    format.codecs.weight = Codec::kExtra8Bits;
  } else {
    format.codecs.stochastic = Stochastic::kBFloat16;
  }
  return in_8_bits(format, codecs, used);
}

template <Width kWidth>
using RealOf = std::conditional_t<kWidth == k64Bit, double, float>;

// The elements in a vector: as many of the widest operand as fill a 16-byte access.
TORCHOPS_INLINE constexpr int lanes_of(Width width) {
  return width == k16Bit || is_fixed(width) ? 8 : width == k64Bit ? 2 : 4;
}

// A slot with its place in the grid.
struct Job {
  Slot slot;
  int32_t first_chunk;  // an empty job shares it with the next
  int32_t unused = 0;   // padding would differ from job to job, and take room in a Payload
};

struct Plan {
  std::vector<Job> jobs;                       // by width
  int32_t first_chunks[kWidthCount + 1] = {};  // of each width, and then the end

  // Throws if the workload has more than kMaxBlocks chunks.
  Plan(const Workload& workload, int rule);

  int32_t chunks() const { return first_chunks[kWidthCount]; }
};

// The last job that starts at or before a block, which is the one that holds it.
template <class Start>
TORCHOPS_INLINE int last_at_or_before(int job_count, int block, const Start& start_of) {
  int low = 0, high = job_count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (start_of(middle) <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace torchops::cuda
