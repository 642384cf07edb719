#include "ops/entries/call.h"

#include <algorithm>

#include "ops/common/encodings.h"
#include "ops/common/walk.h"

namespace torchops {
namespace {

void expect_one_element(const char* op, const View& view) {
  if (view.numel != 1)
    refuse(op, view.argument, "one element", "shape " + shape_text(view.sizes()));
}

void expect_shape_of(const char* op, const View& lead, const View& view) {
  if (std::ranges::equal(view.sizes(), lead.sizes())) return;
  refuse(op, view.argument,
         "shape " + shape_text(lead.sizes()) + " (like " + lead.argument.text() + ")",
         shape_text(view.sizes()));
}

}  // namespace

void expect_length(const char* op, const char* name, size_t got, size_t expected,
                   const std::string& one_for) {
  if (got == expected) return;
  refuse(op, {name}, "length " + std::to_string(expected) + " (" + one_for + ")",
         std::to_string(got));
}

Call::Call(const char* op, const Arguments& arguments, TensorSource& source)
    : op_(op),
      source_(source),
      lead_(arguments[arguments[kParams] ? kParams : kGrads]),
      host_state_(arguments[kHostState].number != 0),
      takes_encodings_(arguments[kStochastic] || arguments[kLayout]),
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
  if (!arguments[kLayout]) add_from_lists(arguments);
}

Operand Call::describe(const Argument& argument, size_t index, bool written) const {
  constexpr size_t kAhead = 3;
  if (index + kAhead < argument.tensors.size())
    source_.will_describe(argument.tensors[index + kAhead]);
  Operand found = source_.describe(argument.tensors[index], written);
  found.view.argument = argument.item(index);
  return found;
}

void Call::expect_usable(const Operand& found, bool or_cpu) const {
  const ArgumentName name = found.view.argument;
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
}

void Call::add_floating(const Operand& found, bool written, bool or_cpu) {
  expect_usable(found, or_cpu);
  if (!is_floating(found.view.dtype)) {
    refuse(op_, found.view.argument, "float32, bfloat16, float16 or float64", found.dtype_name);
  }
  overlap_.add(found.view, written);
}

void Call::add_companion(const View& lead, const Operand& found, Role role) {
  add_floating(found, role != kGrad, host_state_);
  const ArgumentName name = found.view.argument;
  const bool wide = lead.dtype == DType::kFloat64;
  if ((found.view.dtype == DType::kFloat64) != wide) {
    const std::string dtypes = wide ? "float64" : "float32, bfloat16 or float16";
    refuse(op_, name, dtypes + " (like " + lead.argument.text() + ")", found.dtype_name);
  }
  expect_shape_of(op_, lead, found.view);
  if (role == kWeight && found.view.dtype != DType::kFloat32) {
    refuse(op_, name, "float32", found.dtype_name);
  }
}

void Call::add_encoded(const View& lead, const Operand& found, Role role) {
  expect_usable(found, host_state_);
  const View& view = found.view;
  expect_shape_of(op_, lead, view);
  if (role == kExtra ? lead.dtype != DType::kBFloat16 : lead.dtype == DType::kFloat64) {
    const std::string dtypes = role == kExtra ? "bfloat16" : "float32, bfloat16 or float16";
    refuse(op_, lead.argument, dtypes + " beside an integer " + view.argument.text(),
           name_of(lead.dtype));
  }
  if (role != kExtra && !(holds_codes(view.dtype) && (view.contiguous || view.numel == 0))) {
    refuse(op_, view.argument, "a contiguous tensor of int8 or uint8",
           holds_codes(view.dtype) ? "a strided one of shape " + shape_text(view.sizes())
                                   : found.dtype_name);
  }
  overlap_.add(view, true);
}

uint8_t* Call::scales_of(const View& codes, const Operand& found) {
  expect_usable(found, host_state_);
  const View& view = found.view;
  const int64_t blocks = code_blocks(codes.numel);
  if (view.dtype != DType::kByte || view.numel != blocks || (blocks > 0 && !view.contiguous)) {
    refuse(
        op_, view.argument,
        std::to_string(blocks) + " contiguous values in uint8 (for " + codes.argument.text() + ")",
        found.dtype_name + (" of shape " + shape_text(view.sizes())));
  }
  overlap_.add(view, true);
  return reinterpret_cast<uint8_t*>(view.data);
}

// They have the parameter's shape, but for a 1 in `summed_dim`, unless that is negative.
char* Call::statistics_of(const View& lead, const Operand& found, int64_t summed_dim) {
  expect_usable(found, host_state_);
  const View& view = found.view;
  std::vector<int64_t> shape(lead.sizes().begin(), lead.sizes().end());
  if (summed_dim >= 0) shape[summed_dim] = 1;
  const DType dtype = lead.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const bool is_strided = view.numel > 0 && !view.contiguous;
  if (view.dtype != dtype || !std::ranges::equal(view.sizes(), shape) || is_strided) {
    refuse(op_, view.argument,
           std::string("contiguous ") + name_of(dtype) + " of shape " + shape_text(shape) +
               " (for " + lead.argument.text() + ")",
           std::string(is_strided ? "strided " : "") + found.dtype_name + " of shape " +
               shape_text(view.sizes()));
  }
  overlap_.add(view, true);
  return view.data;
}

void Call::add_statistics(const View& lead, const Member& member) {
  Factors found{.rows = 1, .columns = lead.numel};
  if (member.row_statistics) {
    found.of_rows = statistics_of(lead, *member.row_statistics, lead.rank - 1);
    found.rows = lead.size_data[lead.rank - 2];
    found.columns = lead.size_data[lead.rank - 1];
  }
  found.of_columns = statistics_of(lead, *member.column_statistics, lead.rank - 2);
  found.matrices = lead.numel == 0 ? 0 : lead.numel / (found.rows * found.columns);
  batch_.statistics.push_back(found);
}

float* Call::step_count(const Operand& found) {
  expect_usable(found, host_state_);
  const ArgumentName name = found.view.argument;
  if (found.view.dtype != DType::kFloat32) refuse(op_, name, "float32", found.dtype_name);
  expect_one_element(op_, found.view);
  overlap_.add(found.view, true);
  auto* count = reinterpret_cast<float*>(found.view.data);
  if (found.readable) checked(op_, name, *count, kNonNegative);
  return count;
}

void Call::add_from_lists(const Arguments& arguments) {
  Operand operands[kCopies + 1], scales[kMaxStates];
  Operand statistics[2];
  size_t masters_used = 0, statistics_used = 0;
  const Argument& statistics_list = arguments[kStatistics];
  if (statistics_list) {
    size_t needed = 0;
    for (size_t i = 0; i < lead_.tensors.size(); ++i) {
      needed += describe(lead_, i, false).view.rank >= 2 ? 2 : 1;
    }
    expect_length(op_, statistics_list.name, statistics_list.tensors.size(), needed,
                  "two for each parameter with 2 or more dimensions, and one for each other");
  }
  const Argument& scale_list = arguments[kScales];
  if (scale_list) {
    size_t states = 0;
    for (int state = 0; state < kMaxStates; ++state)
      states += arguments[kFirstState + state].tensors.size();
    expect_length(op_, scale_list.name, scale_list.tensors.size(), states, "one for each state");
  }
  for (size_t i = 0; i < lead_.tensors.size(); ++i) {
    const auto item = [&](int meaning, size_t index) -> const Operand* {
      if (!arguments[meaning]) return nullptr;
      return &(operands[meaning] = describe(arguments[meaning], index, meaning != kGrads));
    };
    Member member{.param = item(kParams, i),
                  .grad = item(kGrads, i),
                  .copy = item(kCopies, i),
                  .step = item(kSteps, i),
                  .number = static_cast<int32_t>(i)};
    for (int state = 0; state < kMaxStates; ++state) {
      member.states[state] = item(kFirstState + state, i);
      if (scale_list && member.states[state]) {
        const size_t index = state * lead_.tensors.size() + i;
        member.scales[state] = &(scales[state] = describe(scale_list, index, true));
      }
    }
    if (statistics_list) {
      const auto next = [&](Operand& into) {
        return &(into = describe(statistics_list, statistics_used++, true));
      };
      if (member.param->view.rank >= 2) member.row_statistics = next(statistics[0]);
      member.column_statistics = next(statistics[1]);
    }
    if (arguments[kMasters] && is_16_bit(member.param->view.dtype)) {
      member.master = item(kMasters, masters_used++);
    }
    if (arguments[kRoundingKeys]) member.rounding_key = arguments[kRoundingKeys].integers[i];
    member.stochastic = member.rounding_key && (!takes_encodings_ || arguments[kStochastic].number);
    add(member);
  }
}

void Call::add(const Member& member) {
  Slot slot{.group = member.group, .number = member.number};
  SlotViews views{};
  const auto place = [&](Role role, const View& view) {
    views[role] = &view;
    slot.data[role] = view.data;
    slot.format.dtypes[role] = view.dtype;
  };

  const Operand& first = member.param ? *member.param : *member.grad;
  add_floating(first, member.param != nullptr, false);
  const View& lead = first.view;
  const auto take = [&](Role role, const Operand* found) {
    if (!found) return;
    const bool encoded = is_state(role) ? member.scales[role - kState0] != nullptr
                                        : found == member.master && role == kExtra;
    encoded ? add_encoded(lead, *found, role) : add_companion(lead, *found, role);
    place(role, found->view);
  };
  place(member.param ? kWeight : kGrad, lead);
  if (member.param) take(kGrad, member.grad);
  for (int state = 0; state < kMaxStates; ++state) {
    take(Role(kState0 + state), member.states[state]);
    if (member.scales[state])
      slot.scales[state] = scales_of(member.states[state]->view, *member.scales[state]);
  }

  if (member.master && takes_encodings_ && holds_extra_bits(member.master->view.dtype)) {
    take(kExtra, member.master);
  } else if (member.master) {
    place(kCopy, lead);
    take(kWeight, member.master);
    slot.format.has_master = true;
  } else if (member.copy) {
    expect_usable(*member.copy, true);
    if (member.copy->view.numel > 0) take(kCopy, member.copy);
  }

  if (member.stochastic) {
    slot.format.stochastic = takes_encodings_ ? Stochastic::kAll16Bit : Stochastic::kBFloat16;
  }
  if (slot.format.draws() && !member.rounding_key) {
    refuse(op_, {"rounding_keys"}, "a key for each parameter that is rounded stochastically",
           "none");
  }
  slot.rounding_key = member.rounding_key.value_or(0);
  if (member.step) slot.step = step_count(*member.step);
  slot.numel = lead.numel;
  if (member.column_statistics) add_statistics(lead, member);
  const bool row_major = slot.format.has_codes() || member.column_statistics;
  if (const auto walk = plan_walk(op_, lead, views, row_major)) {
    slot.walk = static_cast<int32_t>(batch_.walks.size());
    batch_.walks.push_back(*walk);
  }
  batch_.slots.push_back(slot);
}

Operand Call::buffer(const Argument& argument, size_t index) const {
  const Operand found = describe(argument, index, true);
  expect_usable(found, false);
  if (found.view.numel > 0 && !found.view.contiguous) {
    refuse(op_, found.view.argument, "a contiguous tensor",
           "a strided one of shape " + shape_text(found.view.sizes()));
  }
  return found;
}

Array Call::reports(const Argument& argument) {
  const View view = buffer(argument, 0).view;
  const int64_t needed = empty() ? 0 : int64_t{batch_.slots.back().number} + 1;
  if (view.dtype != DType::kFloat32 || view.numel < needed) {
    refuse(op_, view.argument, std::to_string(needed) + " or more values in float32",
           "shape " + shape_text(view.sizes()));
  }
  overlap_.add(view, true);
  return {view.data, view.dtype};
}

Scalar Call::read_scalar(const char* name, TensorHandle tensor, Range range, bool integers) {
  const Operand found = describe({name, {tensor}}, 0, false);
  expect_usable(found, true);
  const DType dtype = found.view.dtype;
  const bool real = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  const bool integer = dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kByte;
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
  const Operand found = describe(argument, 0, false);
  expect_usable(found, empty());
  const View& view = found.view;
  if (view.dtype != sum_dtype()) {
    refuse(op_, view.argument, name_of(sum_dtype()), found.dtype_name);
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
