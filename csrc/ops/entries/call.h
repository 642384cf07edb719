// Turns the tensors of one op call into a Batch, checking each on the way.
#pragma once

#include <vector>

#include "ops/common/overlap.h"
#include "ops/common/step_inputs.h"
#include "ops/entries/arguments.h"

namespace torchops {

class Call {
 public:
  Call(const char* op, const Arguments& arguments, TensorSource& source);

  const char* op() const { return op_; }
  Device device() const { return device_; }
  bool empty() const { return batch_.slots.empty(); }
  int64_t size() const { return static_cast<int64_t>(batch_.slots.size()); }

  // A number, or a one-element float tensor on the CPU or the batch's device. Only what the host
  // can read is range-checked.
  Scalar scalar(const Argument& argument, Range range);

  // Like scalar, and integer dtypes are welcome too, as is another device of the same type.
  Scalar flag(const Argument& argument);

  // A contiguous input with two values for each slot, of sum_dtype().
  Array sums(const Argument& argument);

  // float64 if any tensor of the batch is, and otherwise float32.
  DType sum_dtype() const;

  // Ends the checks, after every other argument has been taken.
  void finish() const { overlap_.run(); }

  const Batch& batch() const { return batch_; }

 private:
  Operand operand(ArgumentName name, TensorHandle tensor, bool written, bool or_cpu) const;
  Operand floating(ArgumentName name, TensorHandle tensor, bool written, bool or_cpu);
  Operand companion(const View& lead, ArgumentName name, TensorHandle tensor, Role role);
  float* step_count(ArgumentName name, TensorHandle tensor, bool stochastic);
  Scalar read_scalar(const char* name, TensorHandle tensor, Range range, bool integers);
  void add_slot(const Arguments& arguments, size_t i, size_t& masters_used);

  const char* op_;
  TensorSource& source_;
  const Argument& lead_;  // the list that sets the length and the device
  const bool host_state_;
  Device device_;
  OverlapCheck overlap_;
  Batch batch_;
};

}  // namespace torchops
