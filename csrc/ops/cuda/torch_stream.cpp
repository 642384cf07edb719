#include "ops/cuda/torch_stream.h"

#include <vector>

#include "ops/entries/tensors.h"

namespace torchops::cuda {

struct TorchStream::State {
  int32_t device_index;
  // Not the stable DeviceGuard: that guards a PrivateUse1 device, if the process has one.
  CUDAGuardHandle guard = nullptr;
  void* stream = nullptr;
  std::vector<Tensor> scratch;

  ~State() { aoti_torch_delete_cuda_guard(guard); }
};

TorchStream::TorchStream(int32_t device_index) : state_(new State{device_index}) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_cuda_guard(device_index, &state_->guard));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &state_->stream));
}

TorchStream::~TorchStream() = default;

void* TorchStream::handle() const { return state_->stream; }

void* TorchStream::allocate(size_t bytes) {
  state_->scratch.push_back(allocate_tensor({static_cast<int64_t>(bytes)}, aoti_torch_dtype_uint8(),
                                            aoti_torch_device_type_cuda(), state_->device_index));
  return state_->scratch.back().mutable_data_ptr();
}

}  // namespace torchops::cuda
