#pragma once

#if defined(__CUDACC__)
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for a wider instruction set is left for the linker to share.
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#endif

// A GPU keeps an array in registers only if every index is a constant. A slow path should stay
// short, and take few registers.
#if defined(__CUDA_ARCH__)
#define TORCHOPS_UNROLL _Pragma("unroll")
#define TORCHOPS_KEEP_LOOP _Pragma("unroll 1")
#else
#define TORCHOPS_UNROLL
#define TORCHOPS_KEEP_LOOP
#endif
