// Tensors that Python has described, for the checks and for the ZenFlow worker.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "ops/entries/ops.h"

namespace torchops {

struct Described {
  std::vector<int64_t> sizes, strides;
  std::string dtype, layout, device_type;
  int32_t device_index;
  uintptr_t address;  // need not be a real one, unless `readable`
  bool readable;
  int64_t storage_bytes, storage_offset;

  // Points into this object.
  Operand operand() const {
    static const std::pair<const char*, DType> known[] = {
        {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16},
        {"float64", DType::kFloat64}, {"int32", DType::kInt32},       {"int64", DType::kInt64},
        {"bool", DType::kBool},       {"uint8", DType::kByte},        {"int8", DType::kInt8},
        {"int16", DType::kInt16}};
    const bool is_cpu = device_type == "cpu";
    const auto type = static_cast<int32_t>(std::hash<std::string>()(device_type) | 1);
    Operand found{
        .view = {.data = reinterpret_cast<char*>(address),
                 .size_data = sizes.data(),
                 .stride_data = strides.data(),
                 .rank = std::ssize(sizes),
                 .dtype = DType::kOther},
        .device = is_cpu ? Device{} : Device{type, device_index, device_type.c_str(), false},
        .dtype_name = dtype.c_str(),
        .odd_layout = layout == "strided" ? nullptr : layout.c_str(),
        .storage_bytes = storage_bytes,
        .storage_offset = storage_offset,
        .readable = readable};
    for (const auto& [name, value] : known) {
      if (dtype == name) found.view.dtype = value;
    }
    found.view.measure();
    return found;
  }
};

class DescribedTensors final : public TensorSource {
 public:
  TensorHandle add(const Described& tensor) { return &tensors_.emplace_back(tensor); }

  Operand describe(TensorHandle tensor, bool /*written*/) override {
    return static_cast<const Described*>(tensor)->operand();
  }

  Outline outline(TensorHandle tensor) override {
    const View view = describe(tensor, false).view;
    return {view.dtype, view.rank};
  }

  TensorHandle copy_to(TensorHandle tensor, Device device) override {
    Described copy = *static_cast<const Described*>(tensor);
    copy.device_index = device.index;
    return add(copy);
  }

 private:
  std::deque<Described> tensors_;
};

// A call of an op on such tensors, with all that its checks refer to.
struct DescribedCall {
  Op op;
  DescribedTensors tensors;
  Arguments arguments;
  std::optional<CheckedCall> checked;
};

}  // namespace torchops
