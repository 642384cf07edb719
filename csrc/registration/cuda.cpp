// The CUDA dispatch key. A library of its own, because it cannot load beside a CPU-only torch.
#include <exception>
#include <string>

#include "ops/cuda/launch.h"
#include "registration/kernels.h"

namespace torchops {

Backend& backend() { return cuda::gpu_backend(); }

}  // namespace torchops

// For ctypes, which no exception may reach. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* torchops_register_cuda_kernel(
    const char* op, torchops::ErrorRaiser raise) noexcept {
  static thread_local std::string failure;
  try {
    torchops::register_kernel("CUDA", op, raise);
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  } catch (...) {
    return "an unknown exception";
  }
}
