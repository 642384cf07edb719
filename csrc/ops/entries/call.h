// Turns the tensors of one op call into a Workload, checking each on the way.
#pragma once

#include <functional>
#include <vector>

#include "ops/common/overlap.h"
#include "ops/common/step_inputs.h"
#include "ops/entries/arguments.h"

namespace torchops {

// `one_for` says where the expected length comes from.
void expect_length(const char* op, const char* name, size_t got, size_t expected,
                   const std::string& one_for);

// Which operands each parameter of a call has, beside what its codecs add.
struct Contents {
  int rule = -1;  // whose states they are, if a rule's
  int states = 0;
  bool statistics = false, steps = false, copies = false;
  bool converts = false;  // see conversions.h
};

// Gives a parameter's next array: its count, its statistics, each state and its scales, and last
// its low bits or its copy. `like` has the shape that the array should have.
using NextArray = std::function<Operand(Meaning meaning, const View& like)>;

class Call {
 public:
  Call(const char* op, const Arguments& arguments, TensorSource& source, Contents contents);

  // Checks the operands of the parameter at `index`, and completes its slot. That comes with its
  // codecs, key, group and number. Every op, and the ZenFlow worker, gets its slots from here.
  void add(size_t index, Slot slot, const NextArray& next);

  // Adds a slot for each item of the list arguments.
  void add_from_lists(const Codecs& codecs);

  Operand describe(const Argument& argument, size_t index) const;

  // For messages, such as "exp_avgs".
  const char* name_of_list(Meaning meaning) const;

  // A contiguous tensor on the workload's device. The caller sees to what overlaps it.
  Operand buffer(const Argument& argument, size_t index) const;

  // A float32 vector that is written, with room for each Slot::number.
  Array reports(const Argument& argument);

  const char* op() const { return op_; }
  Device device() const { return device_; }
  bool empty() const { return workload_.slots.empty(); }
  int64_t size() const { return static_cast<int64_t>(workload_.slots.size()); }

  // A number, or a one-element float tensor on the CPU or the workload's device. Only what the host
  // can read is range-checked.
  Scalar scalar(const Argument& argument, Range range);

  // Like scalar, and integer dtypes are welcome too, as is another device of the same type.
  Scalar flag(const Argument& argument);

  // A contiguous input with two values for each slot, of sum_dtype().
  Array sums(const Argument& argument);

  // float64 if any tensor of the workload is, and otherwise float32.
  DType sum_dtype() const;

  // Running it ends the checks, after every other argument has been taken.
  const OverlapCheck& overlap() const { return overlap_; }

  const Workload& workload() const { return workload_; }

 private:
  void expect_usable(const Operand& found, bool or_cpu) const;
  void expect_floats(const Operand& found) const;
  void expect_beside(const View& lead, const Operand& found, Codec codec) const;
  void expect_lengths(const Codecs& codecs) const;
  char* dense_array(const View& lead, Meaning meaning, const NextArray& next, DType dtype,
                    std::span<const int64_t> shape);
  void add_statistics(int32_t number, const View& lead, const NextArray& next);
  float* step_count(const NextArray& next);
  Scalar read_scalar(const char* name, TensorHandle tensor, Range range, bool integers);

  const char* op_;
  const Arguments& arguments_;
  TensorSource& source_;
  const Argument& lead_;  // the list that sets the length and the device
  const Contents contents_;
  const bool host_state_;
  Device device_;
  OverlapCheck overlap_;
  Workload workload_;
};

}  // namespace torchops
