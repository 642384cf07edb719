// The small kernels around a pass.
#pragma once

#include "ops/common/step_inputs.h"
#include "ops/cuda/plan.h"

namespace torchops::cuda {

using Word = uint64_t;

// Carries a piece of a table to the device in its own arguments. A CUDA graph keeps those, whereas
// a copy from pageable memory cannot be captured, and may wait for the device.
template <int kArgumentBytes>
struct Upload {
  static constexpr int kWords = kArgumentBytes / sizeof(Word) - 2;  // an address and a count

  Word* destination;
  Word words[kWords];

  TORCHOPS_INLINE void operator()(int64_t i) const { destination[i] = words[i]; }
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
