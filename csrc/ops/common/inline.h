#pragma once

#if defined(__CUDACC__)
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#else
// Forced, so that no copy compiled for a wider instruction set is left for the linker to share.
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#endif
