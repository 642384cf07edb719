// The small kernels around a pass.
#pragma once

#include "ops/common/step_inputs.h"
#include "ops/cuda/payloads.h"
#include "ops/cuda/plan.h"

namespace torchops::cuda {

// A block for each column of a Payload. See Note [Tables travel in arguments].
template <int kArgumentBytes>
struct Upload {
  static constexpr bool kAddsUp = false;
  static constexpr size_t kBytes = (kArgumentBytes / 8 - 1) * 8;

  union {
    Column columns[kBytes / sizeof(Column)];
    uint32_t words[kBytes / sizeof(uint32_t)];
  };
  uint32_t first_field;

  TORCHOPS_INLINE void operator()(int block, int thread) const {
    const Column column = columns[block];
    const uint32_t* fields = words + first_field + column.start;
    for (uint32_t i = thread; i < column.count; i += kThreads) {
      const uint32_t bit = i * column.bits;
      const uint32_t field =
          column.bits ? fields[bit / 32] >> bit % 32 & ~0u >> (32 - column.bits) : 0;
      column.destination[size_t{i} * column.stride] = column.base + (field << column.shift);
    }
  }
};

TORCHOPS_INLINE Sums share_of_thread(const Sums* chunk_sums, int64_t count, int thread) {
  Sums share{};
  for (int64_t i = thread; i < count; i += kThreads) share.add(chunk_sums[i]);
  return share;
}

// A block for each tensor adds up its chunks.
struct TensorSums {
  static constexpr bool kAddsUp = true;

  const Job* jobs;
  const Sums* chunk_sums;
  Array sums;

  TORCHOPS_INLINE Sums operator()(int block, int thread) const {
    const Job& job = jobs[block];
    return share_of_thread(chunk_sums + job.first_chunk, divide_up(job.slot.numel, kChunk), thread);
  }

  TORCHOPS_INLINE void finish(int block, const Sums& total) const {
    const int64_t row = 2 * int64_t{jobs[block].slot.number};
    sums.set(row, total.first);
    sums.set(row + 1, total.second);
  }
};

// One block adds up all chunks.
struct GlobalNorm {
  static constexpr bool kAddsUp = true;

  const Sums* chunk_sums;
  int chunks;
  Scalar grad_scale;
  Array norm;

  TORCHOPS_INLINE Sums operator()(int /*block*/, int thread) const {
    return share_of_thread(chunk_sums, chunks, thread);
  }

  TORCHOPS_INLINE void finish(int /*block*/, const Sums& total) const {
    norm.set(0, unscaled_norm(total.first, grad_scale.read()));
  }
};

}  // namespace torchops::cuda
