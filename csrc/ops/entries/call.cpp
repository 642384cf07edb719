#include "ops/entries/call.h"

#include <algorithm>

#include "ops/common/walk.h"

namespace torchops {
namespace {

// A float32 count stops growing here, and the random bits of stochastic rounding would repeat.
constexpr float kMaxStochasticSteps = 1 << 24;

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

Call::Call(const char* op, const Arguments& arguments, TensorSource& source)
    : op_(op),
      source_(source),
      lead_(arguments[arguments[kParams] ? kParams : kGrads]),
      host_state_(arguments[kHostState].number != 0),
      overlap_(op) {
  const size_t count = lead_.tensors.size();
  const std::string like_lead = std::string("like ") + lead_.name;
  for (int meaning = kGrads; meaning <= kSteps; ++meaning) {
    const Argument& list = arguments[meaning];
    if (list) expect_length(op, list.name, list.tensors.size(), count, like_lead);
  }
  if (const Argument& keys = arguments[kRoundingKeys]) {
    expect_length(op, keys.name, keys.integers.size(), count, like_lead);
  }
  if (const Argument& masters = arguments[kMasters]) {
    const auto narrow = std::ranges::count_if(
        lead_.tensors, [&](TensorHandle param) { return is_16_bit(source.dtype_of(param)); });
    expect_length(op, masters.name, masters.tensors.size(), narrow,
                  "one for each 16-bit parameter");
  }
  if (count > 0) device_ = source.describe(lead_.tensors[0], false).device;
  batch_.device_index = device_.index;
  batch_.slots.reserve(count);
  overlap_.reserve(count * (kRoleCount + 1));
  size_t masters_used = 0;
  for (size_t i = 0; i < count; ++i) add_slot(arguments, i, masters_used);
}

Operand Call::operand(ArgumentName name, TensorHandle tensor, bool written, bool or_cpu) const {
  Operand found = source_.describe(tensor, written);
  found.view.argument = name;
  if (found.odd_layout) refuse(op_, name, "a dense tensor", found.odd_layout);
  if (found.device != device_ && !(or_cpu && (found.device.is_cpu || lead_.tensors.empty()))) {
    refuse(op_, name, "device " + device_.text() + " (like " + lead_.item(0).text() + ")",
           found.device.text());
  }
  // Sharding wrappers free a tensor's storage and leave its shape.
  const int64_t needed = (found.storage_offset + found.view.extent) * size_of(found.view.dtype);
  if (found.view.numel > 0 && 0 <= found.storage_bytes && found.storage_bytes < needed) {
    refuse(op_, name, "a storage of " + std::to_string(needed) + " bytes",
           std::to_string(found.storage_bytes));
  }
  return found;
}

Operand Call::floating(ArgumentName name, TensorHandle tensor, bool written, bool or_cpu) {
  const Operand found = operand(name, tensor, written, or_cpu);
  if (!is_floating(found.view.dtype)) {
    refuse(op_, name, "float32, bfloat16, float16 or float64", found.dtype_name);
  }
  overlap_.add(found.view, written);
  return found;
}

Operand Call::companion(const View& lead, ArgumentName name, TensorHandle tensor, Role role) {
  const Operand found = floating(name, tensor, role != kGrad, role != kGrad && host_state_);
  const bool wide = lead.dtype == DType::kFloat64;
  if ((found.view.dtype == DType::kFloat64) != wide) {
    const std::string dtypes = wide ? "float64" : "float32, bfloat16 or float16";
    refuse(op_, name, dtypes + " (like " + lead.argument.text() + ")", found.dtype_name);
  }
  if (!std::ranges::equal(found.view.sizes(), lead.sizes())) {
    refuse(op_, name, "shape " + shape_text(lead.sizes()) + " (like " + lead.argument.text() + ")",
           shape_text(found.view.sizes()));
  }
  if (role == kWeight && found.view.dtype != DType::kFloat32) {
    refuse(op_, name, "float32", found.dtype_name);
  }
  return found;
}

float* Call::step_count(ArgumentName name, TensorHandle tensor, bool stochastic) {
  const Operand found = operand(name, tensor, true, host_state_);
  if (found.view.dtype != DType::kFloat32) refuse(op_, name, "float32", found.dtype_name);
  expect_one_element(op_, found.view);
  overlap_.add(found.view, true);
  auto* count = reinterpret_cast<float*>(found.view.data);
  if (found.readable) {
    checked(op_, name, *count, kNonNegative);
    if (stochastic && *count >= kMaxStochasticSteps) {
      refuse(op_, name, "fewer than 16777216 steps with stochastic rounding", number_text(*count));
    }
  }
  return count;
}

void Call::add_slot(const Arguments& arguments, size_t i, size_t& masters_used) {
  Slot slot;
  View views[kRoleCount];
  SlotViews present{};
  const auto place = [&](Role role, const View& view) {
    views[role] = view;
    present[role] = &views[role];
    slot.data[role] = view.data;
    slot.format.dtypes[role] = view.dtype;
  };

  const View lead = floating(lead_.item(i), lead_.tensors[i], bool(arguments[kParams]), false).view;
  const auto take = [&](Role role, const Argument& list, size_t index) {
    if (list) place(role, companion(lead, list.item(index), list.tensors[index], role).view);
  };
  if (arguments[kParams]) {
    place(kWeight, lead);
    take(kGrad, arguments[kGrads], i);
  } else {
    place(kGrad, lead);
  }
  for (int state = 0; state < kMaxStates; ++state) {
    take(Role(kState0 + state), arguments[kFirstState + state], i);
  }

  if (arguments[kMasters] && is_16_bit(lead.dtype)) {
    place(kCopy, lead);
    take(kWeight, arguments[kMasters], masters_used++);
    slot.format.has_master = true;
  } else if (const Argument& copies = arguments[kCopies]) {
    if (operand(copies.item(i), copies.tensors[i], false, true).view.numel > 0) {
      take(kCopy, copies, i);
    }
  }

  if (arguments[kRoundingKeys]) {
    slot.format.stochastic = true;
    slot.rounding_key = static_cast<uint64_t>(arguments[kRoundingKeys].integers[i]);
  }
  if (const Argument& steps = arguments[kSteps]) {
    slot.step = step_count(steps.item(i), steps.tensors[i], slot.format.stochastic);
  }
  slot.numel = lead.numel;
  if (const auto walk = plan_walk(op_, lead, present)) {
    slot.walk = static_cast<int32_t>(batch_.walks.size());
    batch_.walks.push_back(*walk);
  }
  batch_.slots.push_back(slot);
}

Scalar Call::read_scalar(const char* name, TensorHandle tensor, Range range, bool integers) {
  const Operand found = operand({name}, tensor, false, true);
  const DType dtype = found.view.dtype;
  const bool real = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  const bool integer = !is_floating(dtype) && dtype != DType::kOther;
  if (!real && !(integers && integer)) {
    refuse(op_, {name},
           integers ? "float32, float64, int32, int64, uint8 or bool" : "float32 or float64",
           found.dtype_name);
  }
  expect_one_element(op_, found.view);
  if (found.device == device_) overlap_.add(found.view, false);
  const Array array{found.view.data, dtype};
  if (!found.readable) return {.on_device = array};
  return {checked(op_, {name}, array.get(0), range)};
}

Scalar Call::scalar(const Argument& argument, Range range) {
  if (argument.tensors.empty()) return {checked(op_, {argument.name}, argument.number, range)};
  return read_scalar(argument.name, argument.tensors[0], range, false);
}

Scalar Call::flag(const Argument& argument) {
  TensorHandle tensor = argument.tensors[0];
  const Operand found = source_.describe(tensor, false);
  // DeepSpeed makes its flag on the current GPU, wherever the parameters are.
  if (found.device.type == device_.type && found.device != device_ && found.view.numel == 1 &&
      found.storage_bytes != 0) {
    tensor = source_.copy_to(tensor, device_);
  }
  return read_scalar(argument.name, tensor, kAny, true);
}

Array Call::sums(const Argument& argument) {
  const Operand found = operand({argument.name}, argument.tensors[0], false, empty());
  const View& view = found.view;
  if (view.dtype != sum_dtype()) {
    refuse(op_, view.argument, sum_dtype() == DType::kFloat64 ? "float64" : "float32",
           found.dtype_name);
  }
  const int64_t shape[] = {size(), 2};
  if (!std::ranges::equal(view.sizes(), shape) || (view.numel > 0 && !view.contiguous)) {
    refuse(op_, view.argument, "a contiguous tensor of shape " + shape_text(shape),
           "shape " + shape_text(view.sizes()));
  }
  overlap_.add(view, false);
  return {view.data, view.dtype};
}

DType Call::sum_dtype() const {
  const auto is_double = [](const Slot& slot) { return slot.format.is_double(); };
  return std::ranges::any_of(batch_.slots, is_double) ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace torchops
