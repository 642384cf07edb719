// Every call into the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "ops/cuda/kernels.h"
#include "ops/cuda/pass.h"
#include "ops/cuda/torch_stream.h"

// Lets all threads read a kernel's arguments where they lie, and not each from a copy of its own.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define TORCHOPS_IN_PLACE
#else
#define TORCHOPS_IN_PLACE __grid_constant__
#endif

namespace torchops::cuda {

// How many blocks must fit a multiprocessor, which caps the registers. Three keep enough loads
// under way to fill an H100's memory bus; float64, the larger rules and most encodings would spill
// under that cap.
template <class Kernel>
constexpr int kResidentBlocks = 3;

template <class Rule>
concept ManyRegisters = Rule::kManyRegisters;

template <template <class> class Rule, Width kWidth>
constexpr int kResidentBlocks<Blockwise<Pass<Rule, kWidth>>> =
    kWidth == k64Bit || kWidth == kEncoded || kWidth == kSixBytes || ManyRegisters<Rule<float>> ? 2
                                                                                                : 3;

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Kernel>)
    run_kernel(const TORCHOPS_IN_PLACE Kernel kernel) {
  kernel.run(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::string message = std::string("torchops_ds: CUDA error: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Reinstall torchops_ds with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

class Gpu {
 public:
  // CUDA 12 can have large arguments too, but not on every driver that it runs on.
  static constexpr int kArgumentBytes =
      CUDART_VERSION >= 13000 ? kLargeArgumentBytes : kSmallArgumentBytes;

  // Our copy of the CUDA runtime must agree on the device. It is told only if it does not, as
  // cudaSetDevice replaces a green context, and with it the default stream, by the primary one.
  explicit Gpu(int32_t index) : torch_(index) {
    int current = -1;
    check(cudaGetDevice(&current));
    if (current != index) check(cudaSetDevice(index));
  }

  // It lasts until this object's launches have run.
  void* allocate(size_t bytes) { return torch_.allocate(bytes); }

  template <class Kernel>
  void launch(const Kernel& kernel, int blocks) {
    static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= kArgumentBytes);
    if (blocks == 0) return;
    void* arguments[] = {const_cast<Kernel*>(&kernel)};
    check(cudaLaunchKernel(run_kernel<Kernel>, blocks, kThreads, arguments, 0, stream()));
  }

  double wait_and_read(const double* address) {
    double value = 0;
    check(cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDeviceToHost, stream()));
    check(cudaStreamSynchronize(stream()));
    return value;
  }

 private:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(torch_.handle()); }

  TorchStream torch_;
};

}  // namespace torchops::cuda
