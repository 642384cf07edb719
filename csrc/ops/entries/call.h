// Turns the tensors of one op call into a Batch, checking each on the way.
#pragma once

#include <optional>
#include <vector>

#include "ops/common/overlap.h"
#include "ops/common/step_inputs.h"
#include "ops/entries/arguments.h"

namespace torchops {

// What belongs to one parameter, named but not yet checked. Null is absent.
struct Member {
  const Operand *param = nullptr, *grad = nullptr, *states[kMaxStates] = {},
                *scales[kMaxStates] = {};
  const Operand* master = nullptr;  // or extra bits
  const Operand *copy = nullptr, *step = nullptr;
  const Operand *row_statistics = nullptr, *column_statistics = nullptr;
  std::optional<uint64_t> rounding_key;
  bool stochastic = false;
  int32_t group = 0, number = 0;
};

// `one_for` says where the expected length comes from.
void expect_length(const char* op, const char* name, size_t got, size_t expected,
                   const std::string& one_for);

class Call {
 public:
  // Adds the members that the lists describe, unless there is a layout to do that.
  Call(const char* op, const Arguments& arguments, TensorSource& source);

  void add(const Member& member);

  Operand describe(const Argument& argument, size_t index, bool written) const;

  // A contiguous tensor on the batch's device. The caller sees to what overlaps it.
  Operand buffer(const Argument& argument, size_t index) const;

  // A float32 vector that is written, with room for each Slot::number.
  Array reports(const Argument& argument);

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
  void expect_usable(const Operand& found, bool or_cpu) const;
  void add_floating(const Operand& found, bool written, bool or_cpu);
  void add_companion(const View& lead, const Operand& found, Role role);
  void add_encoded(const View& lead, const Operand& found, Role role);
  uint8_t* scales_of(const View& codes, const Operand& found);
  char* statistics_of(const View& lead, const Operand& found, int64_t summed_dim);
  void add_statistics(const View& lead, const Member& member);
  float* step_count(const Operand& found);
  Scalar read_scalar(const char* name, TensorHandle tensor, Range range, bool integers);
  void add_from_lists(const Arguments& arguments);

  const char* op_;
  TensorSource& source_;
  const Argument& lead_;  // the list that sets the length and the device
  const bool host_state_, takes_encodings_;
  Device device_;
  OverlapCheck overlap_;
  Batch batch_;
};

}  // namespace torchops
