// The shape of every launch.
#pragma once

#include <cstdint>

#include "ops/common/rule.h"

namespace torchops::cuda {

inline constexpr int kThreads = 256;  // in every block
inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = ~0u;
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

}  // namespace torchops::cuda
