// Torch's tensors, through its stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

#include "ops/common/errors.h"
#include "ops/common/operand.h"
#include "ops/common/prefetch.h"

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

// Owns the tensors of one call. It keeps torch's bare handles: a stable::Tensor for each would add
// a heap allocation, and with thousands of small tensors those cost more than the checks.
class TorchTensors final : public TensorSource {
 public:
  TorchTensors() = default;
  TorchTensors(const TorchTensors&) = delete;
  TorchTensors& operator=(const TorchTensors&) = delete;
  ~TorchTensors() override;

  void own(std::span<const Handle> handles) {
    owned_.insert(owned_.end(), handles.begin(), handles.end());
  }

  Operand describe(TensorHandle tensor, bool written) override;
  void will_describe(TensorHandle tensor) override { prefetch_metadata(tensor); }
  Outline outline(TensorHandle tensor) override;
  TensorHandle copy_to(TensorHandle tensor, Device device) override;

 private:
  std::vector<Handle> owned_;
  std::vector<Tensor> copies_;
};

}  // namespace torchops
