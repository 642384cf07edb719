#include "ops/entries/packed_call.h"

#include <cmath>
#include <cstring>

#include "ops/common/encodings.h"
#include "ops/entries/layout.h"
#include "ops/entries/ops.h"

namespace torchops {
namespace {

// The bytes of a tensor on the host, as rows.
template <class Row>
class Table {
 public:
  Table(const Call& call, const Argument& argument) {
    const Operand found = call.describe(argument, 0, false);
    const View& view = found.view;
    if (found.odd_layout || !found.device.is_cpu || view.dtype != DType::kByte ||
        !view.contiguous || view.numel % sizeof(Row) != 0 ||
        (0 <= found.storage_bytes && found.storage_bytes < found.storage_offset + view.numel)) {
      refuse(call.op(), view.argument,
             "rows of " + std::to_string(sizeof(Row)) + " bytes on the CPU",
             found.dtype_name + (" of shape " + shape_text(view.sizes())));
    }
    size = view.numel / sizeof(Row);
    data_ = found.readable ? view.data : nullptr;
  }

  // A fake kernel cannot look.
  size_t readable_rows() const { return data_ ? size : 0; }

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
                  .readable = pack.readable};
    found.view.argument = name;
    found.view.data = reinterpret_cast<char*>(address);
    found.view.dtype = dtype;
    return found;
  }

 private:
  const char* op_;
  std::vector<Operand> packs_;
};

}  // namespace

void add_packed_members(Call& call, const Arguments& arguments, int rule) {
  const Table<PackedRow> layout(call, arguments[kLayout]);
  const Argument& grads = arguments[kGrads];
  if (const size_t count = arguments[grads ? kGrads : kParams].tensors.size();
      layout.size != count) {
    refuse(call.op(), {"layout"}, std::to_string(count) + " rows (like grads)",
           std::to_string(layout.size));
  }
  const Packs packs(call, arguments[kPacks]);
  const int64_t groups =
      rule < 0 ? INT32_MAX : Table<PackedSettings>(call, arguments[kSettings]).size;
  const int states = rule < 0 ? 0 : declaration(rule).state_count();
  const View one_element{.numel = 1, .extent = 1};

  Operand param, grad, step, master, arrays[kMaxStates], scales[kMaxStates];
  int64_t last_number = -1;
  for (int64_t i = 0; i < static_cast<int64_t>(layout.readable_rows()); ++i) {
    const PackedRow row = layout[i];
    if (row.group < 0) continue;
    if (row.group >= groups || row.number <= last_number) {
      refuse(call.op(), {"layout", i}, "a group of `settings` and a rising number",
             std::to_string(row.group) + " and " + std::to_string(row.number));
    }
    last_number = row.number;
    Member member{.grad = grads ? &(grad = call.describe(grads, i, false)) : nullptr,
                  .number = row.number};
    if (rule >= 0) {
      member.group = row.group;
      member.param = &(param = call.describe(arguments[kParams], i, true));
      member.step = &(step = packs.find({"steps", i}, row.step, one_element));
      for (int state = 0; state < states; ++state) {
        arrays[state] =
            packs.find({state_list_name(rule, state), i}, row.states[state], param.view);
        member.states[state] = &arrays[state];
        if (row.scales[0].pack < 0) continue;
        const int64_t blocks = code_blocks(param.view.numel);
        scales[state] =
            packs.find({"scales", i}, row.scales[state], {.numel = blocks, .extent = blocks});
        member.scales[state] = &scales[state];
      }
      if (row.master.pack >= 0 && is_16_bit(param.view.dtype)) {
        member.master = &(master = packs.find({"master_params", i}, row.master, param.view));
      }
      member.rounding_key = uint64_t{static_cast<uint32_t>(row.rounding_stream)} << 32;
      member.stochastic = row.stochastic != 0;
    }
    call.add(member);
  }
}

std::vector<StepInputs> packed_groups(Call& call, const Arguments& arguments,
                                      const StepInputs& controls) {
  const Table<PackedSettings> settings(call, arguments[kSettings]);
  const Declaration& declared = declaration(controls.rule);
  const std::vector<TensorHandle>& scalars = arguments[kScalars].tensors;
  std::vector<StepInputs> groups(settings.readable_rows(), controls);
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
