// All the code that only a GPU can run. See Note [Kernels are plain functions].
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "ops/cuda/grid_backend.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/torch_stream.h"

// Lets all threads read a kernel's arguments where they lie, and not each from a copy of its own.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define TORCHOPS_IN_PLACE
#else
#define TORCHOPS_IN_PLACE __grid_constant__
#endif

namespace torchops::cuda {
namespace {

// How many blocks must fit a multiprocessor, which caps the registers. Three keep enough loads
// under way to fill an H100's memory bus; float64 and the larger rules would spill under that cap.
template <class Kernel>
constexpr int kResidentBlocks = 3;

template <class Rule>
concept ManyRegisters = Rule::kManyRegisters;

template <template <class> class Rule, Width kWidth>
constexpr int kResidentBlocks<Blockwise<Pass<Rule, kWidth>>> =
    kWidth == k64Bit || ManyRegisters<Rule<float>> ? 2 : 3;

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Kernel>)
    run_kernel(const TORCHOPS_IN_PLACE Kernel kernel) {
  __shared__ SharedMemory shared;
#pragma unroll
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase > 0) __syncthreads();
    kernel.run(phase, static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x), shared);
  }
}

void check(cudaError_t error) {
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

  void* allocate(size_t bytes) { return torch_.allocate(bytes); }

  template <class Kernel>
  void launch(const Kernel& kernel, int blocks) {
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

}  // namespace

Backend& gpu_backend() {
  static GridBackend<Gpu> instance;
  return instance;
}

}  // namespace torchops::cuda
