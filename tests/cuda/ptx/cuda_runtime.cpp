// Stands in for the CUDA runtime, under the object file that nvcc made of launch.cu.
#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "runtime.h"

Controls controls;

namespace ptx {
namespace {

constexpr int kSuccess = 0, kFailure = 719;
constexpr size_t kMostArgumentBytes = 32764;

struct Dimensions {
  uint32_t x, y, z;
};

// Kernels are registered before this file's variables are made.
std::map<const void*, std::string>& names() {
  static std::map<const void*, std::string> of_functions;
  return of_functions;
}

std::map<std::string, Kernel> kernels;
std::vector<Launch> graph;
std::mutex one_at_a_time;
thread_local std::string last_error;
thread_local int current_device = 0;

void run(Launch& launch) {
  constexpr int64_t kVast = 1 << 16;
  const bool shortened = controls.last_blocks_only && launch.blocks > kVast;
  const int64_t count = shortened ? controls.last_blocks_only : launch.blocks;
  for (int64_t i = 0; i < count; ++i) {
    launch.run_block(launch.blocks - (controls.backwards ? i + 1 : count - i), controls.backwards);
  }
  controls.instructions += std::exchange(launch.instructions, 0);
  controls.accesses += std::exchange(launch.accesses, 0);
}

void launch(const std::string& name, Dimensions grid, Dimensions block, const char* argument) {
  const Kernel& kernel = kernels.at(name);
  if (grid.x < 1 || grid.x > INT32_MAX || block.x < 1 || block.x > 1024 || block.x % kWarpSize ||
      grid.y * grid.z * block.y * block.z != 1 || kernel.argument_bytes > kMostArgumentBytes) {
    throw Fault("invalid configuration");
  }
  ++controls.launches;
  controls.argument_bytes += kernel.argument_bytes;
  Launch launch{&kernel, {argument, argument + kernel.argument_bytes}, grid.x, int(block.x)};
  if (controls.dry) return;
  grant_tensors(launch);
  controls.capturing ? graph.push_back(std::move(launch)) : run(launch);
}

template <class Work>
int status_of(const std::string& name, Work work) {
  const std::lock_guard lock(one_at_a_time);
  try {
    work();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = error.what() + (" (" + name + ")");
    return kFailure;
  }
}

void expect_current(void* stream) {
  if (!stream || stream != current_stream()) throw Fault("not torch's current stream");
}

void expect_no_capture() {
  if (controls.capturing) throw Fault("the host cannot wait during a capture");
}

}  // namespace

extern "C" {

EXPORTED const Operation* operation_named(const char* name) { return find_operation(name); }

EXPORTED void load_kernel(const char* name, const Instruction* code, size_t instructions,
                          const uint64_t* values, size_t constants, size_t registers,
                          size_t argument_bytes, size_t shared_bytes) {
  Kernel& kernel = kernels[name] = {{code, code + instructions},
                                    std::vector<Row>(constants),
                                    registers,
                                    argument_bytes,
                                    shared_bytes};
  for (size_t i = 0; i < constants; ++i) kernel.constants[i].fill(values[i]);
}

EXPORTED int replay_graph() {
  return status_of("a replay", [] { std::ranges::for_each(graph, run); });
}

EXPORTED void forget_graph() {
  graph.clear();
  release_tensors();
}

int cudaLaunchKernel(const void* function, Dimensions grid, Dimensions block, void** arguments,
                     size_t /*dynamic shared memory*/, void* stream) {
  const std::string& name = names().at(function);
  return status_of(name, [&] {
    expect_current(stream);
    launch(name, grid, block, static_cast<const char*>(arguments[0]));
  });
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*direction*/, void* stream) {
  return status_of("a copy", [&] {
    expect_current(stream);
    expect_no_capture();
    std::memcpy(to, from, bytes);
  });
}

int cudaStreamSynchronize(void* stream) {
  return status_of("a wait", [&] {
    expect_current(stream);
    expect_no_capture();
    ++controls.waits;
  });
}

int cudaGetDevice(int* device) {
  *device = current_device;
  return kSuccess;
}

int cudaSetDevice(int device) {
  current_device = device;
  return kSuccess;
}

const char* cudaGetErrorString(int) { return last_error.c_str(); }

// What nvcc's own code calls as the library loads.
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  names()[function] = name;
}

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }

// These serve <<<...>>>, which launch.cu does not use.
int __cudaPopCallConfiguration() { return kFailure; }
int __cudaGetKernel() { return kFailure; }
int __cudaLaunchKernel() { return kFailure; }
}

}  // namespace ptx
