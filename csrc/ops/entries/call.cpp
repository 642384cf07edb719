#include "ops/entries/call.h"

#include <algorithm>

#include "ops/common/encodings.h"
#include "ops/common/walk.h"
#include "ops/entries/ops.h"

namespace torchops {
namespace {

void expect_one_element(const char* op, const View& view) {
  if (view.numel != 1)
    refuse(op, view.argument, "one element", "shape " + shape_text(view.sizes()));
}

}  // namespace

void expect_length(const char* op, const char* name, size_t got, size_t expected,
                   const std::string& one_for) {
  if (got == expected) return;
  refuse(op, {name}, "length " + std::to_string(expected) + " (" + one_for + ")",
         std::to_string(got));
}

Call::Call(const char* op, const Arguments& arguments, TensorSource& source, Contents contents)
    : op_(op),
      arguments_(arguments),
      source_(source),
      lead_(arguments[arguments[kParams] ? kParams : kGrads]),
      contents_(contents),
      host_state_(arguments[kHostState].number != 0),
      overlap_(op) {
  const size_t count = lead_.tensors.size();
  for (int meaning = kGrads; meaning <= kSteps; ++meaning) {
    const Argument& list = arguments[meaning];
    if (!list || list.tensors.size() == count) continue;
    expect_length(op, list.name, list.tensors.size(), count, std::string("like ") + lead_.name);
  }
  if (count > 0) device_ = source.describe(lead_.tensors[0], false).device;
  workload_.device_index = device_.index;
  workload_.slots.reserve(count);
  overlap_.reserve(count * (kRoleCount + 1));
}

Operand Call::describe(const Argument& argument, size_t index) const {
  constexpr size_t kAhead = 3;
  if (index + kAhead < argument.tensors.size())
    source_.will_describe(argument.tensors[index + kAhead]);
  Operand found = source_.describe(argument.tensors[index], argument.is_written);
  found.view.argument = argument.item(index);
  found.is_written = argument.is_written;
  return found;
}

const char* Call::name_of_list(Meaning meaning) const {
  if (meaning < kSteps) return state_list_name(contents_.rule, meaning - kFirstState);
  constexpr const char* kNames[] = {"steps", "master_params", "scales", "statistics"};
  return kNames[meaning - kSteps];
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

void Call::expect_floats(const Operand& found) const {
  if (is_floating(found.view.dtype)) return;
  refuse(op_, found.view.argument, "float32, bfloat16, float16 or float64", found.dtype_name);
}

// Of an array that has a value for each of the parameter's elements.
void Call::expect_beside(const View& lead, const Operand& found, Codec codec) const {
  expect_usable(found, host_state_);
  const View& view = found.view;
  const bool wide = lead.dtype == DType::kFloat64, is_extra = is_extra_bits(codec);
  if (codec == Codec::kFloats) {
    expect_floats(found);
    if ((view.dtype == DType::kFloat64) != wide) {
      const std::string dtypes = wide ? "float64" : "float32, bfloat16 or float16";
      refuse(op_, view.argument, dtypes + " (like " + lead.argument.text() + ")", found.dtype_name);
    }
  } else if (view.dtype != dtype_of(codec)) {
    refuse(op_, view.argument, name_of(dtype_of(codec)), found.dtype_name);
  } else if (is_extra ? lead.dtype != DType::kBFloat16 : wide) {
    const std::string dtypes = is_extra ? "bfloat16" : "float32, bfloat16 or float16";
    refuse(op_, lead.argument, dtypes + " beside an integer " + view.argument.text(),
           name_of(lead.dtype));
  } else if (!is_low_bits(codec) && !view.contiguous && view.numel > 0) {
    refuse(op_, view.argument, "a contiguous tensor",
           "a strided one of shape " + shape_text(view.sizes()));
  }
  if (!std::ranges::equal(view.sizes(), lead.sizes())) {
    refuse(op_, view.argument,
           "shape " + shape_text(lead.sizes()) + " (like " + lead.argument.text() + ")",
           shape_text(view.sizes()));
  }
}

// Takes a contiguous array that has a shape of its own.
char* Call::dense_array(const View& lead, Meaning meaning, const NextArray& next, DType dtype,
                        std::span<const int64_t> shape) {
  View like{.size_data = shape.data(), .rank = std::ssize(shape), .numel = 1};
  for (const int64_t size : shape) like.extent = like.numel *= size;
  const Operand found = next(meaning, like);
  expect_usable(found, host_state_);
  const View& view = found.view;
  const bool is_strided = view.numel > 0 && !view.contiguous;
  const bool fits =
      meaning == kScales ? view.numel == like.numel : std::ranges::equal(view.sizes(), shape);
  if (view.dtype != dtype || !fits || is_strided) {
    refuse(op_, view.argument,
           std::string("contiguous ") + name_of(dtype) + " of shape " + shape_text(shape) +
               " (for " + lead.argument.text() + ")",
           std::string(is_strided ? "strided " : "") + found.dtype_name + " of shape " +
               shape_text(view.sizes()));
  }
  overlap_.add(view, found.is_written);
  return view.data;
}

// They have the parameter's shape, but for a 1 in the dimension that each is a mean over.
void Call::add_statistics(int32_t number, const View& lead, const NextArray& next) {
  const auto take = [&](int64_t summed_dim) {
    std::vector<int64_t> shape(lead.sizes().begin(), lead.sizes().end());
    if (summed_dim >= 0) shape[summed_dim] = 1;
    const DType dtype = lead.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    return dense_array(lead, kStatistics, next, dtype, shape);
  };
  Factors found{.rows = 1, .columns = lead.numel};
  if (lead.rank >= 2) {
    found.of_rows = take(lead.rank - 1);
    found.rows = lead.size_data[lead.rank - 2];
    found.columns = lead.size_data[lead.rank - 1];
  }
  found.of_columns = take(lead.rank - 2);
  found.matrices = lead.numel == 0 ? 0 : lead.numel / (found.rows * found.columns);
  workload_.statistics.resize(number);
  workload_.statistics.push_back(found);
}

float* Call::step_count(const NextArray& next) {
  const Operand found = next(kSteps, {.numel = 1, .extent = 1});
  expect_usable(found, host_state_);
  const ArgumentName name = found.view.argument;
  if (found.view.dtype != DType::kFloat32) refuse(op_, name, "float32", found.dtype_name);
  expect_one_element(op_, found.view);
  overlap_.add(found.view, found.is_written);
  auto* count = reinterpret_cast<float*>(found.view.data);
  if (found.readable) checked(op_, name, *count, kNonNegative);
  return count;
}

void Call::add(size_t index, Slot slot, const NextArray& next) {
  Codecs& codecs = slot.format.codecs;
  View kept[kRoleCount];
  SlotViews views{};
  const auto place = [&](Role role, const Operand& found) {
    views[role] = &(kept[role] = found.view);
    slot.data[role] = found.view.data;
    slot.format.dtypes[role] = found.view.dtype;
    overlap_.add(found.view, found.is_written);
  };
  const Operand first = describe(lead_, index);
  const View& lead = first.view;
  const auto take = [&](Role role, const Operand& found, Codec codec = Codec::kFloats) {
    expect_beside(lead, found, codec);
    place(role, found);
  };

  expect_usable(first, false);
  expect_floats(first);
  if (!is_16_bit(lead.dtype) && !contents_.converts) codecs.weight = Codec::kFloats;
  place(!arguments_[kParams] ? kGrad : slot.format.has_master() ? kCopy : kWeight, first);
  if (arguments_[kParams] && arguments_[kGrads]) take(kGrad, describe(arguments_[kGrads], index));
  if (contents_.steps) slot.step = step_count(next);
  if (contents_.statistics) add_statistics(slot.number, lead, next);
  for (int state = 0; state < contents_.states; ++state) {
    const Codec codec = codecs.states[state];
    take(Role(kState0 + state), next(Meaning(kFirstState + state), lead), codec);
    if (codec == Codec::kFloats) continue;
    const int64_t blocks[] = {code_blocks(lead.numel)};
    slot.scales[state] =
        reinterpret_cast<uint8_t*>(dense_array(lead, kScales, next, DType::kByte, blocks));
  }
  if (codecs.weight != Codec::kFloats) {
    take(slot.format.has_master() ? kWeight : kExtra, next(kLowBits, lead), codecs.weight);
  } else if (contents_.copies) {
    const Operand copy = next(kCopies, lead);
    copy.view.numel > 0 ? take(kCopy, copy) : expect_usable(copy, true);
  }

  if (slot.format.draws() && slot.key == Key::kAbsent && !contents_.converts) {
    refuse(op_, {"rounding_keys"}, "a key for each parameter that is rounded stochastically",
           "none");
  }
  slot.numel = lead.numel;
  const bool row_major = slot.format.has_codes() || contents_.statistics || contents_.converts;
  if (const auto walk = plan_walk(op_, lead, views, row_major)) {
    slot.walk = static_cast<int32_t>(workload_.walks.size());
    workload_.walks.push_back(*walk);
  }
  workload_.slots.push_back(slot);
}

// Of the lists whose lengths depend on the parameters.
void Call::expect_lengths(const Codecs& codecs) const {
  size_t low_bits = 0, statistics = 0, states = 0;
  if (codecs.weight != Codec::kFloats || contents_.statistics) {
    for (const TensorHandle tensor : lead_.tensors) {
      const Outline param = source_.outline(tensor);
      low_bits += codecs.weight != Codec::kFloats && is_16_bit(param.dtype);
      statistics += contents_.statistics * (param.rank >= 2 ? 2 : 1);
    }
  }
  for (int state = 0; state < contents_.states; ++state) {
    states += lead_.tensors.size() * (codecs.states[state] == Codec::kFloats ? 1 : 2);
  }
  const auto expect = [&](Meaning meaning, size_t expected, const char* one_for) {
    const Argument& list = arguments_[meaning];
    if (list) expect_length(op_, list.name, list.tensors.size(), expected, one_for);
  };
  if (contents_.converts) return;  // its lists are all of one length
  expect(kLowBits, low_bits, "one for each 16-bit parameter");
  expect(kStatistics, statistics,
         "two for each parameter with 2 or more dimensions, and one for each other");
  expect(kState, statistics + states + low_bits,
         "each parameter's statistics, states with their scales, and low bits");
}

void Call::add_from_lists(const Codecs& codecs) {
  const size_t count = lead_.tensors.size();
  expect_lengths(codecs);
  Slot slot{.format = {.codecs = codecs}};
  const Argument& keys = arguments_[kRoundingKeys];
  const int64_t* key_data = keys.integers.data();
  if (keys.tensors.empty() && keys) {
    expect_length(op_, keys.name, keys.integers.size(), count, std::string("like ") + lead_.name);
    slot.key = Key::kValue;
  } else if (keys) {
    const Operand found = describe(keys, 0);
    expect_usable(found, true);
    const View& view = found.view;
    if (view.dtype != DType::kInt64 || view.numel != int64_t(count) || !view.contiguous) {
      refuse(op_, view.argument, std::to_string(count) + " contiguous values in int64",
             found.dtype_name + (" of shape " + shape_text(view.sizes())));
    }
    overlap_.add(view, false);
    key_data = reinterpret_cast<const int64_t*>(view.data);
    slot.key = found.readable ? Key::kValue : Key::kDeviceAddress;
  }

  size_t index = 0, used[kMeaningCount] = {};
  const NextArray next = [&](Meaning meaning, const View&) {
    const Meaning list = arguments_[meaning] ? meaning : kState;
    Operand found = describe(arguments_[list], used[list]++);
    if (list == kState) found.view.argument = {name_of_list(meaning), int64_t(index)};
    return found;
  };
  for (; index < count; ++index) {
    slot.number = static_cast<int32_t>(index);
    if (slot.key == Key::kValue) slot.rounding_key = key_data[index];
    if (slot.key == Key::kDeviceAddress) slot.rounding_key = uint64_t(key_data + index);
    add(index, slot, next);
  }
}

Operand Call::buffer(const Argument& argument, size_t index) const {
  const Operand found = describe(argument, index);
  expect_usable(found, false);
  if (found.view.numel > 0 && !found.view.contiguous) {
    refuse(op_, found.view.argument, "a contiguous tensor",
           "a strided one of shape " + shape_text(found.view.sizes()));
  }
  return found;
}

Array Call::reports(const Argument& argument) {
  const View view = buffer(argument, 0).view;
  const int64_t needed = empty() ? 0 : int64_t{workload_.slots.back().number} + 1;
  if (view.dtype != DType::kFloat32 || view.numel < needed) {
    refuse(op_, view.argument, std::to_string(needed) + " or more values in float32",
           "shape " + shape_text(view.sizes()));
  }
  overlap_.add(view, true);
  return {view.data, view.dtype};
}

Scalar Call::read_scalar(const char* name, TensorHandle tensor, Range range, bool integers) {
  const Operand found = describe({name, {tensor}}, 0);
  expect_usable(found, true);
  const DType dtype = found.view.dtype;
  const bool real = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  const bool integer = dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kByte ||
                       dtype == DType::kBool;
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
  const Operand found = describe(argument, 0);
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
  return std::ranges::any_of(workload_.slots, is_double) ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace torchops
