#include <pybind11/stl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ops/cpu/kernels.h"
#include "ops/entries/ops.h"
#include "registration/cpu.h"
#include "registration/python/bindings.h"
#include "registration/python/described.h"

namespace torchops {
namespace {

namespace py = pybind11;
using namespace py::literals;

Argument take_argument(const Parameter& parameter, py::handle value, DescribedTensors& tensors) {
  if (value.is_none()) return {};
  const Parameter::Type type = parameter.type;
  Argument argument{.name = parameter.name.c_str(),
                    .is_list = type == Parameter::kTensors,
                    .is_written = parameter.is_written};
  if (type == Parameter::kTensor) {
    argument.tensors = {tensors.add(value.cast<const Described&>())};
  } else if (type == Parameter::kTensors) {
    for (const py::handle item : value) {
      argument.tensors.push_back(tensors.add(item.cast<const Described&>()));
    }
  } else if (type == Parameter::kIntegers) {
    argument.integers.resize(py::len(value));  // no check looks at their values
  } else if (type == Parameter::kFloats) {
    argument.numbers = value.cast<std::vector<double>>();
  } else if (type == Parameter::kText) {
    argument.texts = {value.cast<std::string>()};
  } else if (type == Parameter::kTexts) {
    argument.texts = value.cast<std::vector<std::string>>();
  } else {
    argument.number = value.cast<double>();
  }
  return argument;
}

// See _C.pyi.
std::unique_ptr<DescribedCall> check_call(const std::string& name, const py::list& values,
                                          const std::vector<std::string>& labels) {
  auto call = std::unique_ptr<DescribedCall>(new DescribedCall{op_named(name)});
  Op& op = call->op;
  for (size_t i = 0; i < labels.size(); ++i)
    (i == 0 ? op.name : op.parameters.at(i - 1).name) = labels[i];
  for (size_t i = 0; i < values.size(); ++i) {
    const Parameter& parameter = op.parameters.at(i);
    call->arguments[parameter.meaning] = take_argument(parameter, values[i], call->tensors);
  }
  call->checked.emplace(op, call->arguments, call->tensors);
  return call;
}

py::tuple exported(Range range) {
  return py::make_tuple(range.text, range.low, range.high, range.low == -kInfinity);
}

py::list rules() {
  py::list all;
  for (int rule = 0; rule < kRuleCount; ++rule) {
    const Declaration& declared = declaration(rule);
    py::list inputs;
    for (const Input& input : std::span(declared.inputs, declared.input_count())) {
      const char* kinds[] = {"scalar", "number", "flag"};
      inputs.append(py::make_tuple(input.name, kinds[input.kind], exported(input.range),
                                   input.preset, input.key ? input.key : input.name,
                                   input.at_most));
    }
    py::list states;
    for (const State& state : std::span(declared.states, declared.state_count())) {
      states.append(py::make_tuple(state.name, kCodecNames[int(state.in_8_bits)]));
    }
    all.append(py::make_tuple(declared.name, states, inputs, declared.op, declared.two_passes,
                              declared.only_measures, declared.factored));
  }
  return all;
}

py::list ops() {
  py::list all;
  for (const Op& op : optimizer_ops()) {
    py::dict meanings;
    for (const Parameter& parameter : op.parameters) {
      meanings[parameter.name.c_str()] = (parameter.inverted ? "!" : "") + parameter.meaning_name;
    }
    const char* actions[] = {"step", "norm", "check", "encode", "decode"};
    all.append(py::make_tuple(op.name, op.schema, op.rule, actions[int(op.action)], meanings));
  }
  return all;
}

py::dict ranges() {
  return py::dict("any"_a = exported(kAny), "non_negative"_a = exported(kNonNegative),
                  "rate"_a = exported(kRate), "positive"_a = exported(kPositive),
                  "bound"_a = exported(kBound), "step"_a = exported(kStep),
                  "finite"_a = exported(kFinite), "share"_a = exported(kShare));
}

// It is only advice, so a refusal does not matter.
void advise_huge_pages(uintptr_t address, size_t bytes) {
  const uintptr_t skipped = -address & (sysconf(_SC_PAGESIZE) - 1);
  if (bytes > skipped)
    madvise(reinterpret_cast<void*>(address + skipped), bytes - skipped, MADV_HUGEPAGE);
}

}  // namespace

void bind_core(pybind11::module_& module) {
  module.def("rules", &rules);
  module.def("optimizer_ops", &ops);
  module.def("advise_huge_pages", &advise_huge_pages);
  module.def("ranges", &ranges);
  module.def("register_kernel", [](const std::string& op, const std::string& dispatch_key) {
    register_host_kernel(dispatch_key, op, raise_in_python);
  });
  py::class_<Described>(module, "Described")
      .def(py::init<std::vector<int64_t>, std::vector<int64_t>, std::string, std::string,
                    std::string, int32_t, uintptr_t, bool, int64_t, int64_t>());
  py::class_<DescribedCall>(module, "DescribedCall").def(py::init(&check_call));
  module.def("instruction_set", &cpu::instruction_set);
  module.def("supported_instruction_sets", &cpu::supported_instruction_sets);
  module.def("use_instruction_set", &cpu::use_instruction_set);
}

}  // namespace torchops
