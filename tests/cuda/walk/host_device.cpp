// Takes the place of csrc/ops/cuda/launch.cu. See Note [Kernels are plain functions].
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

// Mirrored by Controls in library.py, which says what each field means.
struct Controls {
  int planted, scalars_on_device, backwards, capturing, last_blocks_only, failing_allocation;
  int views_elsewhere;
  int launches, waits, allocations;
};

#define EXPORTED __attribute__((visibility("default")))

extern "C" {
EXPORTED Controls controls;
}

#define PLANTED(number) (controls.planted == number)

#include "ops/common/errors.h"
#include "ops/cuda/grid_backend.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/plan.cpp"

namespace torchops::cuda {
namespace {

// As a float, an index or an address, this is of no use to one who reads it before it is written.
constexpr int kGarbage = 0xff;

struct Work {
  std::vector<std::function<void()>> launches;
  std::vector<std::unique_ptr<char[]>> memory;

  void run() const {
    for (const auto& launch : launches) launch();
  }
};

std::vector<Work> graph;

int in_order(int i, int count) { return controls.backwards ? count - 1 - i : i; }

template <class Kernel>
void walk_grid(const Kernel& kernel, int blocks) {
  for (int b = 0; b < blocks; ++b) {
    const int block = in_order(b, blocks);
    if (controls.last_blocks_only > 0 && block < blocks - controls.last_blocks_only) continue;
    SharedMemory shared;
    std::memset(&shared, kGarbage, sizeof shared);
    for (int phase = 0; phase < Kernel::kPhases; ++phase) {
      for (int t = 0; t < kThreads; ++t) kernel.run(phase, block, in_order(t, kThreads), shared);
    }
  }
}

// As on a GPU, launches run later, from copies of their arguments.
class HostDevice {
 public:
  static constexpr int kArgumentBytes = kLargeArgumentBytes;

  explicit HostDevice(int32_t /*index*/) {}

  ~HostDevice() {
    if (controls.capturing) {
      graph.push_back(std::move(work_));
    } else {
      work_.run();
    }
  }

  void* allocate(size_t bytes) {
    if (++controls.allocations == controls.failing_allocation) {
      throw OutOfDeviceMemory("out of memory");
    }
    return std::memset(work_.memory.emplace_back(new char[bytes]).get(), kGarbage, bytes);
  }

  template <class Kernel>
  void launch(const Kernel& kernel, int blocks) {
    if (blocks < 1) throw std::runtime_error("invalid launch configuration");
    ++controls.launches;
    work_.launches.push_back([kernel, blocks] { walk_grid(kernel, blocks); });
  }

  double wait_and_read(const double* address) {
    ++controls.waits;
    work_.run();
    work_.launches.clear();
    return *address;
  }

 private:
  Work work_;
};

}  // namespace

Backend& gpu_backend() {
  static GridBackend<HostDevice> instance;
  return instance;
}

}  // namespace torchops::cuda

extern "C" {

EXPORTED void replay_graph() {
  for (const auto& work : torchops::cuda::graph) work.run();
}

EXPORTED void forget_graph() { torchops::cuda::graph.clear(); }

// The linker's --wrap sends three calls to torch through here. The first moves the kernels from the
// CUDA key to the CPU's; the others can make the entries take a CPU tensor for some device's.
decltype(aoti_torch_library_init_impl) __real_aoti_torch_library_init_impl;
decltype(aoti_torch_device_type_cpu) __real_aoti_torch_device_type_cpu;
decltype(aoti_torch_get_device_index) __real_aoti_torch_get_device_index;

AOTITorchError __wrap_aoti_torch_library_init_impl(const char* space, const char* /*key*/,
                                                   const char* file, uint32_t line,
                                                   TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_impl(space, "CPU", file, line, library);
}

int32_t __wrap_aoti_torch_device_type_cpu() {
  return controls.scalars_on_device ? -1 : __real_aoti_torch_device_type_cpu();
}

AOTITorchError __wrap_aoti_torch_get_device_index(AtenTensorHandle tensor, int32_t* index) {
  int64_t offset = 0;
  aoti_torch_get_storage_offset(tensor, &offset);
  if (!controls.views_elsewhere || offset == 0)
    return __real_aoti_torch_get_device_index(tensor, index);
  *index = 1;
  return AOTI_TORCH_SUCCESS;
}
}
