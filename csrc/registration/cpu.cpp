// The CPU dispatch key.
#include "registration/cpu.h"

#include <torch/csrc/stable/ops.h>

#include "ops/cpu/cpu_backend.h"
#include "registration/kernels.h"

namespace torchops {
namespace {

class TorchThreads final : public cpu::Threads {
 public:
  int count() const override { return static_cast<int>(torch::stable::get_num_threads()); }

  void run(int workers, const std::function<void()>& work) override {
    torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work();
    });
  }
};

}  // namespace

Backend& backend() {
  static TorchThreads threads;
  static cpu::CpuBackend instance(threads);
  return instance;
}

void register_host_kernel(const std::string& dispatch_key, const std::string& op,
                          ErrorRaiser raise) {
  register_kernel(dispatch_key.c_str(), op, raise);
}

}  // namespace torchops
