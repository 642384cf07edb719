// A kernel is a struct of arguments, whose run() every thread calls. These are the two kinds.
#pragma once

#include "ops/cuda/grid.h"

namespace torchops::cuda {

// Calls task(i) for every i below `count`, one on each thread.
template <class Task>
struct ForEach {
  Task task;
  int64_t count;

  __device__ void run(int block, int thread) const {
    const int64_t i = int64_t{block} * kThreads + thread;
    if (i < count) task(i);
  }
};

// Calls task(block, thread) on every thread. If Task::kAddsUp, the Sums that a block's threads
// return are added in a fixed order and given to task.finish(block, total).
template <class Task>
struct Blockwise {
  Task task;

  __device__ void run(int block, int thread) const {
    if constexpr (Task::kAddsUp) {
      __shared__ Sums of_warp[kThreads / kWarpSize];
      Sums sums = task(block, thread);
      TORCHOPS_UNROLL
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        sums.add({__shfl_down_sync(kWholeWarp, sums.first, distance),
                  __shfl_down_sync(kWholeWarp, sums.second, distance)});
      }
      if (thread % kWarpSize == 0) of_warp[thread / kWarpSize] = sums;
      __syncthreads();
      if (thread > 0) return;
      for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sums.add(of_warp[warp]);
      task.finish(block, sums);
    } else {
      task(block, thread);
    }
  }
};

}  // namespace torchops::cuda
