#include "ops/entries/tensors.h"

namespace torchops {
namespace {

// The shim's own calls, because its C++ wrappers throw on dtypes and devices newer than 2.11.
template <class T, class Getter>
T ask(Getter getter, Handle tensor) {
  T value{};
  TORCH_ERROR_CODE_CHECK(getter(tensor, &value));
  return value;
}

struct KnownDType {
  int32_t code;
  DType dtype;
  const char* name;
};

const KnownDType& known_dtype(Handle tensor) {
  static const KnownDType known[] = {
      {aoti_torch_dtype_float32(), DType::kFloat32, "float32"},
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16, "bfloat16"},
      {aoti_torch_dtype_float16(), DType::kFloat16, "float16"},
      {aoti_torch_dtype_float64(), DType::kFloat64, "float64"},
      {aoti_torch_dtype_int32(), DType::kInt32, "int32"},
      {aoti_torch_dtype_int64(), DType::kInt64, "int64"},
      {aoti_torch_dtype_bool(), DType::kBool, "bool"},
      {aoti_torch_dtype_uint8(), DType::kByte, "uint8"},
      {aoti_torch_dtype_int8(), DType::kInt8, "int8"},
      {aoti_torch_dtype_int16(), DType::kInt16, "int16"},
      {aoti_torch_dtype_complex32(), DType::kOther, "complex32"},
      {aoti_torch_dtype_complex64(), DType::kOther, "complex64"},
      {aoti_torch_dtype_complex128(), DType::kOther, "complex128"},
      {aoti_torch_dtype_float8_e4m3fn(), DType::kOther, "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e5m2(), DType::kOther, "float8_e5m2"},
  };
  static const KnownDType unknown = {-1, DType::kOther, "another dtype"};
  const auto code = ask<int32_t>(aoti_torch_get_dtype, tensor);
  for (const KnownDType& entry : known) {
    if (entry.code == code) return entry;
  }
  return unknown;
}

Device device_of(Handle tensor) {
  const auto type = ask<int32_t>(aoti_torch_get_device_type, tensor);
  if (type == aoti_torch_device_type_cpu()) return {type};
  const char* name = type == aoti_torch_device_type_cuda() ? "cuda" : "another device";
  return {type, ask<int32_t>(aoti_torch_get_device_index, tensor), name, false};
}

}  // namespace

TorchTensors::~TorchTensors() {
  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < owned_.size(); ++i) {
    if (i + kAhead < owned_.size()) will_describe(owned_[i + kAhead]);
    aoti_torch_delete_tensor_object(owned_[i]);
  }
}

Operand TorchTensors::describe(TensorHandle handle, bool written) {
  const auto tensor = static_cast<Handle>(handle);
  // The dispatcher does not look into optional lists, so these do arrive.
  if (const auto layout = ask<int32_t>(aoti_torch_get_layout, tensor);
      layout != aoti_torch_layout_strided()) {
    return {.odd_layout =
                layout == aoti_torch_layout_sparse_coo() ? "sparse_coo" : "another layout"};
  }
  const KnownDType& dtype = known_dtype(tensor);
  Operand found{.view = {.size_data = ask<int64_t*>(aoti_torch_get_sizes, tensor),
                         .stride_data = ask<int64_t*>(aoti_torch_get_strides, tensor),
                         .rank = ask<int64_t>(aoti_torch_get_dim, tensor),
                         .dtype = dtype.dtype},
                .device = device_of(tensor),
                .dtype_name = dtype.name};
  found.view.measure();
  found.readable = found.device.is_cpu;
  if (found.view.numel == 0) return found;
  found.storage_bytes = ask<int64_t>(aoti_torch_get_storage_size, tensor);
  found.storage_offset = ask<int64_t>(aoti_torch_get_storage_offset, tensor);
  if (found.storage_bytes == 0) return found;  // torch would refuse to give its address
  found.view.data = static_cast<char*>(
      written ? ask<void*>(torch_get_mutable_data_ptr, tensor)
              : const_cast<void*>(ask<const void*>(torch_get_const_data_ptr, tensor)));
  return found;
}

Outline TorchTensors::outline(TensorHandle handle) {
  const auto tensor = static_cast<Handle>(handle);
  return {known_dtype(tensor).dtype, ask<int64_t>(aoti_torch_get_dim, tensor)};
}

TensorHandle TorchTensors::copy_to(TensorHandle handle, Device device) {
  const auto tensor = static_cast<Handle>(handle);
  const std::vector<int64_t> shape(ask<int64_t>(aoti_torch_get_dim, tensor), 1);
  const auto dtype = ask<int32_t>(aoti_torch_get_dtype, tensor);
  const Tensor& copy =
      copies_.emplace_back(allocate_tensor(shape, dtype, device.type, device.index));
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), tensor, /*non_blocking=*/1));
  return copy.get();
}

}  // namespace torchops
