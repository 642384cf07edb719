// Between floats and 16-bit storage: to nearest, ties to even, subnormals kept.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include "ops/common/dtype.h"
#include "ops/cuda/lanes.h"

namespace torchops::cuda {

// Each lane holds 16 bits, in its low half.
template <int kLanes>
using Shorts = Lanes<uint32_t, kLanes>;

template <int kLanes>
TORCHOPS_INLINE Lanes<float, kLanes> widen(DType dtype, Shorts<kLanes> x) {
  if (dtype == DType::kBFloat16) {
    TORCHOPS_RETURN_LANES(float, torchops::from_bits(x.lanes[i] << 16));
  }
  TORCHOPS_RETURN_LANES(float,
                        c10::Half(static_cast<uint16_t>(x.lanes[i]), c10::Half::from_bits()));
}

template <int kLanes>
TORCHOPS_INLINE Shorts<kLanes> narrow(DType dtype, Lanes<float, kLanes> x) {
  if (dtype == DType::kBFloat16) {
    TORCHOPS_RETURN_LANES(uint32_t, c10::BFloat16(x.lanes[i]).x);
  }
  TORCHOPS_RETURN_LANES(uint32_t, c10::Half(x.lanes[i]).x);
}

}  // namespace torchops::cuda
