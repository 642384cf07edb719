// Turns the tensors of one op call into a Batch, checking each on the way. meta/call.py makes the
// same checks in the same order with the same words.
#pragma once

#include <optional>
#include <vector>

#include "ops/common/overlap.h"
#include "ops/common/ranges.h"
#include "ops/common/step_inputs.h"
#include "ops/entries/tensors.h"

namespace torchops {

// A tensor argument or a list of them; absent if it has no name.
struct Operands {
  const char* name = nullptr;
  std::vector<Handle> tensors;
  bool is_list = true;

  Operands() = default;
  Operands(const char* name, const Tensors& list) : name(name), tensors(list.handles()) {}
  Operands(const char* name, const Tensor& one) : name(name), tensors{one.get()}, is_list(false) {}

  explicit operator bool() const { return name != nullptr; }
  ArgumentName item(size_t i) const { return {name, is_list ? static_cast<int64_t>(i) : -1}; }
};

struct BatchArguments {
  Operands params, grads, exp_avgs, exp_avg_sqs, steps;
  Operands masters;  // one for each 16-bit parameter
  Operands copies;   // an empty one is absent
  const std::vector<int64_t>* rounding_keys = nullptr;
};

class Call {
 public:
  Call(const char* op, const BatchArguments& arguments);

  const char* op() const { return op_; }
  bool empty() const { return batch_.slots.empty(); }
  int64_t size() const { return static_cast<int64_t>(batch_.slots.size()); }

  double number(const char* name, double value, Range range) const {
    return checked(op_, {name}, value, range);
  }

  // A one-element float tensor on the CPU, where it is range-checked, or on the batch's device.
  Scalar scalar(const char* name, const Tensor& tensor, Range range);

  // Like scalar, and integer dtypes are welcome too, as is another device of the same type.
  Scalar flag(const char* name, const Tensor& tensor);

  // A contiguous input of the given shape and the dtype of norm_dtype().
  Array norms(const char* name, const Tensor& tensor, std::vector<int64_t> shape);

  // float64 if any tensor of the batch is, and otherwise float32.
  DType norm_dtype() const;

  struct Output {
    Tensor tensor;
    Array array;
  };
  Output output(std::vector<int64_t> shape, DType dtype) const;

  // Ends the checks. Call it after every other argument has been taken.
  const Batch& batch() const;

 private:
  struct Device {
    int32_t type, index;
    bool operator==(const Device&) const = default;
    bool is_cpu() const;
    std::string text() const;
  };

  static Device device_of(Handle tensor);
  View view(ArgumentName name, Handle tensor, bool written) const;
  View floating(ArgumentName name, Handle tensor, bool written);
  View companion(const View& lead, ArgumentName name, Handle tensor, bool written);
  void expect_device(ArgumentName name, Handle tensor, bool or_cpu) const;
  float* step_count(ArgumentName name, Handle tensor, bool stochastic);
  Scalar read_scalar(const char* name, Handle tensor, Range range, bool integers);
  Tensor allocate(const std::vector<int64_t>& shape, int32_t dtype_code) const;
  void add_slot(const BatchArguments& arguments, size_t i, size_t& masters_used);

  const char* op_;
  Operands lead_;  // the list that sets the length and the device
  Device device_;
  OverlapCheck overlap_;
  Batch batch_;
  std::optional<Tensor> flag_copy_;
};

}  // namespace torchops
