// Note [Kernels are plain functions]
// A kernel is a struct of arguments with a host/device function that one thread runs for one phase.
// A barrier stands between phases and nowhere else, and only shared memory lasts from one phase to
// the next. So no thread can miss a barrier, and a loop over blocks, phases and threads on the CPU
// (tests/cuda/grid_walk.cpp) runs the very code that launch.cu runs on the GPU.
#pragma once

#include <cstdint>

#include "ops/common/rule.h"

// An array stays in registers only if every index is a constant; a slow path should stay short.
#if defined(__CUDA_ARCH__)
#define TORCHOPS_UNROLL _Pragma("unroll")
#define TORCHOPS_KEEP_LOOP _Pragma("unroll 1")
#else
#define TORCHOPS_UNROLL
#define TORCHOPS_KEEP_LOOP
#endif

namespace torchops::cuda {

inline constexpr int kThreads = 256;  // in every block
inline constexpr int64_t kMaxBlocks = INT32_MAX;

// The arguments of a kernel: what every driver and GPU accepts, and what all of CUDA 13's do.
inline constexpr int kSmallArgumentBytes = 4096;
inline constexpr int kLargeArgumentBytes = 32764;

TORCHOPS_INLINE constexpr int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

struct Sums {
  double first, second;

  TORCHOPS_INLINE void add(const Sums& other) {
    first += other.first;
    second += other.second;
  }
};

inline constexpr int kColumns = 16;

struct SharedMemory {
  Sums of_thread[kThreads];
  Sums of_column[kColumns];
};

// Calls task(i) for every i below `count`, one on each thread.
template <class Task>
struct ForEach {
  static constexpr int kPhases = 1;

  Task task;
  int64_t count;

  TORCHOPS_INLINE void run(int /*phase*/, int block, int thread, SharedMemory&) const {
    const int64_t i = int64_t{block} * kThreads + thread;
    if (i < count) task(i);
  }
};

// Calls task(block, thread) on every thread. If Task::kAddsUp, the Sums that a block's threads
// return are added in a fixed order and given to task.finish(block, total).
template <class Task>
struct Blockwise {
  static constexpr int kPhases = Task::kAddsUp ? 3 : 1;

  Task task;

  TORCHOPS_INLINE void run(int phase, int block, int thread, SharedMemory& shared) const {
    if constexpr (!Task::kAddsUp) {
      task(block, thread);
    } else if (phase == 0) {
      shared.of_thread[thread] = task(block, thread);
    } else if (phase == 1 && thread < kColumns) {
      Sums column{};
      for (int i = thread; i < kThreads; i += kColumns) column.add(shared.of_thread[i]);
      shared.of_column[thread] = column;
    } else if (phase == 2 && thread == 0) {
      Sums total{};
      for (int i = 0; i < kColumns; ++i) total.add(shared.of_column[i]);
      task.finish(block, total);
    }
  }
};

}  // namespace torchops::cuda
