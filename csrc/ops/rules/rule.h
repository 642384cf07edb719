// What every rule shares. A rule is the arithmetic of one pass over a tensor:
//
//   struct Rule {
//     using Real = T;                          // float, or double for float64 tensors
//     static constexpr Roles kReads, kWrites;
//     static constexpr int kSums;              // how many per-tensor sums it feeds
//     Rule(const Settings&, const TensorFacts&);
//     template <class V> void update(Element<V>&) const;                 // if it writes
//     template <class V> void measure(const Element<V>&, V* terms) const;  // if kSums > 0
//   };
//
// V is a Real or a SIMD vector of them: it has + - * /, comparisons, sqrt and select.
#pragma once

#include <cmath>

#if defined(__CUDACC__)
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for a wider instruction set is left for the linker to share.
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#endif

namespace torchops {

// kWeight is what the rule moves: the parameter, or its master. kCopy receives the new weight in
// another dtype: the 16-bit parameter beside a master, LAMB's p_copy, or ZenFlow's stale copy.
enum Role : int { kWeight, kGrad, kExpAvg, kExpAvgSq, kCopy, kRoleCount };

using Roles = unsigned;

template <Role... kRoles>
inline constexpr Roles kRoleSet = (0u | ... | (1u << kRoles));

TORCHOPS_INLINE constexpr bool contains(Roles roles, Role role) { return (roles >> role) & 1u; }

template <class V>
struct Element {
  V weight, grad, exp_avg, exp_avg_sq;
};

// The values that hold for a whole call.
struct Settings {
  double lr, beta1, beta2, eps, weight_decay;
  double grad_factor;  // unscaling, clipping and maximize in one
  double grad_shrink;  // a power of two near 1 / grad_scale: see Note [Large loss scales]
  double min_coeff, max_coeff;
  bool decoupled_decay, bias_correction, eps_inside_sqrt;
  bool skip;
};

// The values that hold for one tensor.
struct TensorFacts {
  double step = 1;         // the step being taken, counted from 1
  double trust_ratio = 1;  // LAMB's second pass only
};

// Note [Large loss scales]
// GradScaler raises its scale until a gradient overflows, which bfloat16 and float32 do near 2^127.
// Squares would overflow long before, and one factor that unscales and clips would be subnormal.
// So a power of two comes first. That is exact, and changes no bit where nothing overflows.
template <class T>
struct GradFactor {
  T power_of_two, rest;

  TORCHOPS_INLINE explicit GradFactor(const Settings& s)
      : power_of_two(s.grad_shrink), rest(s.grad_factor / s.grad_shrink) {}

  template <class V>
  TORCHOPS_INLINE V operator()(V grad) const {
    return grad * V(power_of_two) * V(rest);
  }
};

TORCHOPS_INLINE double bias_correction(const Settings& settings, double beta, double step) {
  return settings.bias_correction ? 1 - ::pow(beta, step) : 1;
}

template <class V>
TORCHOPS_INLINE V select(bool condition, V if_true, V if_false) {
  return condition ? if_true : if_false;
}

TORCHOPS_INLINE float sqrt(float x) { return ::sqrtf(x); }
TORCHOPS_INLINE double sqrt(double x) { return ::sqrt(x); }

}  // namespace torchops
