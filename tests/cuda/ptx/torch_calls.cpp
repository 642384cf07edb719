// Makes the CPU's tensors pass for a GPU's. The linker's --wrap sends a call of `f` to __wrap_f.
#include <torch/csrc/stable/c/shim.h>

#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "runtime.h"

namespace ptx {
namespace {

using Clock = std::chrono::steady_clock;

struct Grant {
  uint64_t address, bytes;
  bool writable;
};

thread_local std::map<AtenTensorHandle, Grant> grants;
thread_local void* stream = nullptr;
thread_local Clock::time_point guarded_since;
std::vector<AtenTensorHandle> kept_by_graph;

// From its first element to its last.
uint64_t bytes_of(AtenTensorHandle tensor) {
  int64_t rank, *sizes, *strides, extent = 1;
  int32_t dtype;
  aoti_torch_get_dim(tensor, &rank);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  aoti_torch_get_dtype(tensor, &dtype);
  for (int d = 0; d < rank; ++d) {
    if (sizes[d] == 0) return 0;
    extent += (sizes[d] - 1) * strides[d];
  }
  return extent * aoti_torch_dtype_element_size(dtype);
}

void grant(AtenTensorHandle tensor, const void* address, bool writable) {
  if (!controls.dry)
    grants[tensor] = {reinterpret_cast<uint64_t>(address), bytes_of(tensor), writable};
}

}  // namespace

void* current_stream() { return stream; }

void grant_tensors(Launch& launch) {
  for (const auto& [tensor, grant] : grants) {
    launch.readable.add(grant.address, grant.bytes);
    if (grant.writable) launch.writable.add(grant.address, grant.bytes);
  }
  launch.readable.merge();
  launch.writable.merge();
}

void release_tensors() {
  for (const auto tensor : std::exchange(kept_by_graph, {}))
    aoti_torch_delete_tensor_object(tensor);
}

#define WRAP(name, ...)         \
  decltype(name) __real_##name; \
  auto __wrap_##name(__VA_ARGS__)

extern "C" {

WRAP(aoti_torch_library_init_impl, const char* space, const char* /*key*/, const char* file,
     uint32_t line, TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_impl(space, "CPU", file, line, library);
}

WRAP(aoti_torch_device_type_cpu) {
  return controls.scalars_on_device ? -1 : __real_aoti_torch_device_type_cpu();
}

WRAP(aoti_torch_get_device_type, AtenTensorHandle tensor, int32_t* type) {
  void* data = nullptr;
  if (controls.layout) aoti_torch_get_data_ptr(tensor, &data);
  const auto address = reinterpret_cast<int64_t>(data);
  if (!address || (address != controls.layout && address != controls.settings)) {
    return __real_aoti_torch_get_device_type(tensor, type);
  }
  *type = __wrap_aoti_torch_device_type_cpu();
  return AOTI_TORCH_SUCCESS;
}

WRAP(aoti_torch_get_device_index, AtenTensorHandle tensor, int32_t* index) {
  int64_t offset = 0;
  aoti_torch_get_storage_offset(tensor, &offset);
  *index = controls.views_elsewhere && offset != 0 ? 1 : -1;
  return AOTI_TORCH_SUCCESS;
}

WRAP(torch_get_mutable_data_ptr, AtenTensorHandle tensor, void** address) {
  const auto status = __real_torch_get_mutable_data_ptr(tensor, address);
  grant(tensor, *address, true);
  return status;
}

WRAP(torch_get_const_data_ptr, AtenTensorHandle tensor, const void** address) {
  const auto status = __real_torch_get_const_data_ptr(tensor, address);
  grant(tensor, *address, false);
  return status;
}

WRAP(aoti_torch_empty_strided, int64_t rank, const int64_t* sizes, const int64_t* strides,
     int32_t dtype, int32_t device_type, int32_t /*index*/, AtenTensorHandle* tensor) {
  const bool scratch = device_type == aoti_torch_device_type_cuda();
  if (scratch && ++controls.allocations == controls.failing_allocation) return AOTI_TORCH_FAILURE;
  const auto status = __real_aoti_torch_empty_strided(
      rank, sizes, strides, dtype, __real_aoti_torch_device_type_cpu(), -1, tensor);
  if (status != AOTI_TORCH_SUCCESS || controls.dry) return status;
  void* address = nullptr;
  aoti_torch_get_data_ptr(*tensor, &address);
  std::memset(address, 0xff, bytes_of(*tensor));  // of no use as a float, an index or an address
  return status;
}

WRAP(aoti_torch_delete_tensor_object, AtenTensorHandle tensor) {
  grants.erase(tensor);
  if (!controls.capturing) return __real_aoti_torch_delete_tensor_object(tensor);
  kept_by_graph.push_back(tensor);  // as a graph's memory pool does
  return AOTI_TORCH_SUCCESS;
}

int32_t aoti_torch_create_cuda_guard(int32_t /*index*/, void** guard) {
  *guard = stream = &stream;
  guarded_since = Clock::now();
  return AOTI_TORCH_SUCCESS;
}

int32_t aoti_torch_delete_cuda_guard(void*) {
  stream = nullptr;
  controls.nanoseconds += std::chrono::nanoseconds(Clock::now() - guarded_since).count();
  return AOTI_TORCH_SUCCESS;
}

int32_t aoti_torch_get_current_cuda_stream(int32_t /*index*/, void** current) {
  *current = stream;
  return AOTI_TORCH_SUCCESS;
}
}

}  // namespace ptx
