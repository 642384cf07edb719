#include "ops/entries/packed_call.h"

#include <cmath>
#include <cstring>

#include "ops/entries/layout.h"
#include "ops/entries/ops.h"

namespace torchops {
namespace {

// The bytes of a tensor on the host, as rows.
template <class Row>
class Table {
 public:
  Table(const Call& call, const Argument& argument) {
    const Operand found = call.describe(argument, 0);
    const View& view = found.view;
    if (found.odd_layout || !found.readable || view.dtype != DType::kByte || !view.contiguous ||
        view.numel % sizeof(Row) != 0 ||
        (0 <= found.storage_bytes && found.storage_bytes < found.storage_offset + view.numel)) {
      refuse(call.op(), view.argument,
             "rows of " + std::to_string(sizeof(Row)) + " bytes on the CPU",
             found.dtype_name + (" of shape " + shape_text(view.sizes())));
    }
    size = view.numel / sizeof(Row);
    data_ = view.data;
  }

  Row operator[](size_t i) const {
    Row row;
    std::memcpy(&row, data_ + i * sizeof(Row), sizeof row);
    return row;
  }

  size_t size;

 private:
  const char* data_;
};

class Packs {
 public:
  Packs(const Call& call, const Argument& list) : op_(call.op()) {
    for (size_t i = 0; i < list.tensors.size(); ++i) packs_.push_back(call.buffer(list, i));
  }

  // An array with the sizes and strides of `like`.
  Operand find(ArgumentName name, const PackedArray& array, const View& like) const {
    const auto dtype = static_cast<DType>(array.dtype);
    if (array.pack < 0 || array.pack >= std::ssize(packs_) || size_of(dtype) == 0) {
      refuse(op_, name, "a place in `packs` and a known dtype", "none in `layout`");
    }
    const Operand& pack = packs_[array.pack];
    const int64_t width = size_of(dtype), room = pack.view.numel * size_of(pack.view.dtype);
    const auto address = reinterpret_cast<uintptr_t>(pack.view.data) + array.offset;
    if (array.offset < 0 || array.offset > room - like.extent * width ||
        (address & (width - 1)) != 0) {
      refuse(op_, name,
             "an aligned place within the " + std::to_string(room) + " bytes of its pack",
             "offset " + std::to_string(array.offset));
    }
    Operand found{.view = like,
                  .device = pack.device,
                  .dtype_name = name_of(dtype),
                  .readable = pack.readable,
                  .is_written = true};
    found.view.argument = name;
    found.view.data = reinterpret_cast<char*>(address);
    found.view.dtype = dtype;
    return found;
  }

 private:
  const char* op_;
  std::vector<Operand> packs_;
};

// The same shape without gaps. It points into `strides`.
View row_major(View like, std::vector<int64_t>& strides) {
  strides.assign(like.rank, 1);
  for (int64_t d = like.rank - 1; d > 0; --d) strides[d - 1] = strides[d] * like.size_data[d];
  like.stride_data = strides.data();
  like.extent = like.numel;
  like.contiguous = true;
  return like;
}

// Refuses a codec that is none of the weight's, or of that state of the rule.
void expect_codecs_of(const char* op, int rule, const Codecs& codecs) {
  bool fits = codecs.weight == Codec::kFloats || is_low_bits(codecs.weight);
  for (int i = 0; const State& state : declaration(rule).states) {
    const Codec codec = codecs.states[i++];
    fits &= codec == Codec::kFloats || (state.name && codec == state.in_8_bits);
  }
  if (!fits) refuse(op, {"layout"}, "codecs that the rule takes", "others");
}

}  // namespace

void add_packed_slots(Call& call, const Arguments& arguments, int rule) {
  const Table<PackedRow> layout(call, arguments[kLayout]);
  if (const size_t count = arguments[kParams].tensors.size(); layout.size != count) {
    refuse(call.op(), {"layout"}, std::to_string(count) + " rows (like params)",
           std::to_string(layout.size));
  }
  const Packs packs(call, arguments[kPacks]);
  const int64_t groups = Table<PackedSettings>(call, arguments[kSettings]).size;

  PackedRow row;
  bool is_row_major;
  std::vector<int64_t> strides;
  int64_t index = 0, used = 0, last_number = -1;
  const NextArray next = [&](Meaning meaning, const View& like) {
    return packs.find({call.name_of_list(meaning), index}, row.arrays[used++],
                      is_row_major && !like.contiguous ? row_major(like, strides) : like);
  };
  for (; index < static_cast<int64_t>(layout.size); ++index, used = 0) {
    row = layout[index];
    if (row.group < 0 || row.group >= groups || row.number <= last_number) {
      refuse(call.op(), {"layout", index}, "a group of `settings` and a rising number",
             std::to_string(row.group) + " and " + std::to_string(row.number));
    }
    last_number = row.number;
    expect_codecs_of(call.op(), rule, row.codecs);
    Slot slot{.rounding_key = row.rounding_key,
              .group = row.group,
              .number = row.number,
              .format = {.codecs = row.codecs},
              .key = Key::kValue};
    is_row_major = slot.format.has_codes();
    call.add(index, slot, next);
  }
}

std::vector<StepInputs> packed_groups(Call& call, const Arguments& arguments,
                                      const StepInputs& controls) {
  const Table<PackedSettings> settings(call, arguments[kSettings]);
  const Declaration& declared = declaration(controls.rule);
  const std::vector<TensorHandle>& scalars = arguments[kScalars].tensors;
  std::vector<StepInputs> groups(settings.size, controls);
  size_t used = 0;
  for (size_t group = 0; group < groups.size(); ++group) {
    const PackedSettings row = settings[group];
    for (int i = 0; i < declared.input_count(); ++i) {
      Argument given{.name = declared.inputs[i].name, .number = row.inputs[i]};
      if (std::isnan(given.number) && used < scalars.size()) given.tensors = {scalars[used++]};
      groups[group].inputs[i] = call.scalar(given, declared.inputs[i].range);
    }
    groups[group].maximize = row.maximize != 0;
  }
  return groups;
}

}  // namespace torchops
