// Tensor arguments. Lists keep torch's bare handles: a stable::Tensor for each would add a heap
// allocation, and with thousands of small tensors those scattered blocks cost more than the checks.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

#include "ops/common/errors.h"

namespace torchops {

using Tensor = torch::stable::Tensor;
using Handle = AtenTensorHandle;

// Contiguous, from torch's allocator.
inline Tensor allocate_tensor(const std::vector<int64_t>& shape, int32_t dtype_code,
                              int32_t device_type, int32_t device_index) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  Handle handle = nullptr;
  // The stable ABI reports no reason. With these arguments, it is the lack of memory.
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), dtype_code,
                               device_type, device_index, &handle) == AOTI_TORCH_SUCCESS) {
    return Tensor(handle);
  }
  if (device_type == aoti_torch_device_type_cpu()) throw std::bad_alloc();
  // Batch-size finders look for the first four words.
  throw OutOfDeviceMemory(
      "CUDA out of memory. torchops_ds could not allocate its scratch on cuda:" +
      std::to_string(device_index));
}

// Takes ownership of the handles of a list argument.
class Tensors {
 public:
  explicit Tensors(std::vector<Handle> handles) : handles_(std::move(handles)) {}
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;
  ~Tensors() {
    for (const Handle handle : handles_) aoti_torch_delete_tensor_object(handle);
  }

  const std::vector<Handle>& handles() const { return handles_; }

 private:
  std::vector<Handle> handles_;
};

}  // namespace torchops
