#include "ops/entries/call.h"

#include <algorithm>
#include <stdexcept>

#include "ops/common/walk.h"

namespace torchops {
namespace {

// A float32 count stops growing here, and the random bits of stochastic rounding would repeat.
constexpr float kMaxStochasticSteps = 1 << 24;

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

const KnownDType& dtype_of(Handle tensor) {
  static const KnownDType known[] = {
      {aoti_torch_dtype_float32(), DType::kFloat32, "float32"},
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16, "bfloat16"},
      {aoti_torch_dtype_float16(), DType::kFloat16, "float16"},
      {aoti_torch_dtype_float64(), DType::kFloat64, "float64"},
      {aoti_torch_dtype_int32(), DType::kInt32, "int32"},
      {aoti_torch_dtype_int64(), DType::kInt64, "int64"},
      {aoti_torch_dtype_bool(), DType::kByte, "bool"},
      {aoti_torch_dtype_uint8(), DType::kByte, "uint8"},
      {aoti_torch_dtype_int8(), DType::kOther, "int8"},
      {aoti_torch_dtype_int16(), DType::kOther, "int16"},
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

void expect_length(const char* op, const char* name, size_t got, size_t expected,
                   const std::string& one_for) {
  if (got == expected) return;
  refuse(op, {name}, "length " + std::to_string(expected) + " (" + one_for + ")",
         std::to_string(got));
}

void expect_one_element(const char* op, const View& view) {
  if (view.numel != 1)
    refuse(op, view.argument, "one element", "shape " + shape_text(view.sizes()));
}

}  // namespace

bool Call::Device::is_cpu() const { return type == aoti_torch_device_type_cpu(); }

std::string Call::Device::text() const {
  if (is_cpu()) return "cpu";
  if (type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(index);
  return "another device";
}

Call::Device Call::device_of(Handle tensor) {
  Device device{ask<int32_t>(aoti_torch_get_device_type, tensor), -1};
  if (!device.is_cpu()) device.index = ask<int32_t>(aoti_torch_get_device_index, tensor);
  return device;
}

Call::Call(const char* op, const BatchArguments& arguments)
    : op_(op),
      lead_(arguments.params ? arguments.params : arguments.grads),
      device_{aoti_torch_device_type_cpu(), -1},
      overlap_(op) {
  const size_t count = lead_.tensors.size();
  const std::string like_lead = std::string("like ") + lead_.name;
  for (const Operands& list :
       {arguments.grads, arguments.exp_avgs, arguments.exp_avg_sqs, arguments.steps}) {
    if (list) expect_length(op, list.name, list.tensors.size(), count, like_lead);
  }
  if (arguments.rounding_keys) {
    expect_length(op, "rounding_keys", arguments.rounding_keys->size(), count, like_lead);
  }
  if (arguments.masters) {
    const auto narrow = std::ranges::count_if(
        lead_.tensors, [](Handle param) { return is_16_bit(dtype_of(param).dtype); });
    expect_length(op, arguments.masters.name, arguments.masters.tensors.size(), narrow,
                  "one for each 16-bit parameter");
  }
  if (count > 0) device_ = device_of(lead_.tensors[0]);
  batch_.device_index = device_.index;
  batch_.slots.reserve(count);
  overlap_.reserve(count * 6);
  size_t masters_used = 0;
  for (size_t i = 0; i < count; ++i) add_slot(arguments, i, masters_used);
}

View Call::view(ArgumentName name, Handle tensor, bool written) const {
  View view{.argument = name,
            .size_data = ask<int64_t*>(aoti_torch_get_sizes, tensor),
            .stride_data = ask<int64_t*>(aoti_torch_get_strides, tensor),
            .rank = ask<int64_t>(aoti_torch_get_dim, tensor),
            .dtype = dtype_of(tensor).dtype};
  view.measure();
  if (view.numel == 0) return view;
  // Sharding wrappers free a tensor's storage and leave its shape.
  const auto bytes = ask<int64_t>(aoti_torch_get_storage_size, tensor);
  const auto needed =
      (ask<int64_t>(aoti_torch_get_storage_offset, tensor) + view.extent) * size_of(view.dtype);
  if (bytes < needed) {
    refuse(op_, name, "a storage of " + std::to_string(needed) + " bytes", std::to_string(bytes));
  }
  view.data = static_cast<char*>(
      written ? ask<void*>(torch_get_mutable_data_ptr, tensor)
              : const_cast<void*>(ask<const void*>(torch_get_const_data_ptr, tensor)));
  return view;
}

void Call::expect_device(ArgumentName name, Handle tensor, bool or_cpu) const {
  const Device device = device_of(tensor);
  if (device == device_ || (or_cpu && (device.is_cpu() || lead_.tensors.empty()))) return;
  refuse(op_, name, "device " + device_.text() + " (like " + lead_.item(0).text() + ")",
         device.text());
}

View Call::floating(ArgumentName name, Handle tensor, bool written) {
  expect_device(name, tensor, false);
  const View found = view(name, tensor, written);
  if (!is_floating(found.dtype)) {
    refuse(op_, name, "float32, bfloat16, float16 or float64", dtype_of(tensor).name);
  }
  overlap_.add(found, written);
  return found;
}

View Call::companion(const View& lead, ArgumentName name, Handle tensor, bool written) {
  const View found = floating(name, tensor, written);
  const bool wide = lead.dtype == DType::kFloat64;
  if ((found.dtype == DType::kFloat64) != wide) {
    const std::string dtypes = wide ? "float64" : "float32, bfloat16 or float16";
    refuse(op_, name, dtypes + " (like " + lead.argument.text() + ")", dtype_of(tensor).name);
  }
  if (!std::ranges::equal(found.sizes(), lead.sizes())) {
    refuse(op_, name, "shape " + shape_text(lead.sizes()) + " (like " + lead.argument.text() + ")",
           shape_text(found.sizes()));
  }
  return found;
}

float* Call::step_count(ArgumentName name, Handle tensor, bool stochastic) {
  expect_device(name, tensor, false);
  const View found = view(name, tensor, true);
  if (found.dtype != DType::kFloat32) refuse(op_, name, "float32", dtype_of(tensor).name);
  expect_one_element(op_, found);
  overlap_.add(found, true);
  auto* count = reinterpret_cast<float*>(found.data);
  if (device_.is_cpu()) {
    checked(op_, name, *count, Range::kNonNegative);
    if (stochastic && *count >= kMaxStochasticSteps) {
      refuse(op_, name, "fewer than 16777216 steps with stochastic rounding", number_text(*count));
    }
  }
  return count;
}

void Call::add_slot(const BatchArguments& arguments, size_t i, size_t& masters_used) {
  Slot slot;
  View views[kRoleCount];
  SlotViews present{};
  const auto place = [&](Role role, const View& view) {
    views[role] = view;
    present[role] = &views[role];
    slot.data[role] = view.data;
    slot.format.dtypes[role] = view.dtype;
  };

  const View lead = floating(lead_.item(i), lead_.tensors[i], bool(arguments.params));
  const auto take = [&](Role role, const Operands& list, size_t index) {
    if (list) place(role, companion(lead, list.item(index), list.tensors[index], role != kGrad));
  };
  if (arguments.params) {
    place(kWeight, lead);
    take(kGrad, arguments.grads, i);
  } else {
    place(kGrad, lead);
  }
  take(kExpAvg, arguments.exp_avgs, i);
  take(kExpAvgSq, arguments.exp_avg_sqs, i);

  if (arguments.masters && is_16_bit(lead.dtype)) {
    place(kCopy, lead);
    take(kWeight, arguments.masters, masters_used);
    if (views[kWeight].dtype != DType::kFloat32) {
      refuse(op_, views[kWeight].argument, "float32",
             dtype_of(arguments.masters.tensors[masters_used]).name);
    }
    ++masters_used;
    slot.format.has_master = true;
  } else if (arguments.copies &&
             ask<int64_t>(aoti_torch_get_numel, arguments.copies.tensors[i]) > 0) {
    take(kCopy, arguments.copies, i);
  } else if (arguments.copies) {
    expect_device(arguments.copies.item(i), arguments.copies.tensors[i], true);
  }

  if (arguments.rounding_keys) {
    slot.format.stochastic = true;
    slot.rounding_key = static_cast<uint64_t>((*arguments.rounding_keys)[i]);
  }
  if (arguments.steps) {
    slot.step =
        step_count(arguments.steps.item(i), arguments.steps.tensors[i], slot.format.stochastic);
  }
  slot.numel = lead.numel;
  if (const auto walk = plan_walk(op_, lead, present)) {
    slot.walk = static_cast<int32_t>(batch_.walks.size());
    batch_.walks.push_back(*walk);
  }
  batch_.slots.push_back(slot);
}

Scalar Call::read_scalar(const char* name, Handle tensor, Range range, bool integers) {
  expect_device({name}, tensor, true);
  const View found = view({name}, tensor, false);
  const bool real = found.dtype == DType::kFloat32 || found.dtype == DType::kFloat64;
  const bool integer = !is_floating(found.dtype) && found.dtype != DType::kOther;
  if (!real && !(integers && integer)) {
    refuse(op_, {name},
           integers ? "float32, float64, int32, int64, uint8 or bool" : "float32 or float64",
           dtype_of(tensor).name);
  }
  expect_one_element(op_, found);
  const Device device = device_of(tensor);
  if (device == device_) overlap_.add(found, false);
  const Array array{found.data, found.dtype};
  if (!device.is_cpu()) return {.on_device = array};
  return {.value = number(name, array.get(0), range)};
}

Scalar Call::scalar(const char* name, const Tensor& tensor, Range range) {
  return read_scalar(name, tensor.get(), range, false);
}

Scalar Call::flag(const char* name, const Tensor& tensor) {
  Handle handle = tensor.get();
  const Device device = device_of(handle);
  // DeepSpeed makes its flag on the current GPU, wherever the parameters are.
  if (device.type == device_.type && device != device_ && tensor.numel() == 1) {
    view({name}, handle, false);  // refuses a freed storage
    const std::vector<int64_t> shape(tensor.dim(), 1);
    const Tensor& copy =
        flag_copy_.emplace(allocate(shape, ask<int32_t>(aoti_torch_get_dtype, handle)));
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), handle, /*non_blocking=*/1));
    handle = copy.get();
  }
  return read_scalar(name, handle, Range::kAny, true);
}

Array Call::norms(const char* name, const Tensor& input, std::vector<int64_t> shape) {
  const Handle tensor = input.get();
  expect_device({name}, tensor, empty());
  const View found = view({name}, tensor, false);
  if (found.dtype != norm_dtype()) {
    refuse(op_, {name}, norm_dtype() == DType::kFloat64 ? "float64" : "float32",
           dtype_of(tensor).name);
  }
  if (!std::ranges::equal(found.sizes(), shape) || (found.numel > 0 && !found.contiguous)) {
    refuse(op_, {name}, "a contiguous tensor of shape " + shape_text(shape),
           "shape " + shape_text(found.sizes()));
  }
  overlap_.add(found, false);
  return {found.data, found.dtype};
}

DType Call::norm_dtype() const {
  const auto is_double = [](const Slot& slot) { return slot.format.is_double(); };
  return std::ranges::any_of(batch_.slots, is_double) ? DType::kFloat64 : DType::kFloat32;
}

Tensor Call::allocate(const std::vector<int64_t>& shape, int32_t dtype_code) const {
  return allocate_tensor(shape, dtype_code, device_.type, device_.index);
}

Call::Output Call::output(std::vector<int64_t> shape, DType dtype) const {
  const Tensor tensor = allocate(
      shape, dtype == DType::kFloat64 ? aoti_torch_dtype_float64() : aoti_torch_dtype_float32());
  return {tensor, {tensor.mutable_data_ptr(), dtype}};
}

const Batch& Call::batch() const {
  overlap_.run();
  return batch_;
}

}  // namespace torchops
