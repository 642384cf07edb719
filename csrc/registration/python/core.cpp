#include <pybind11/stl.h>

#include "ops/cpu/kernels.h"
#include "ops/entries/ops.h"
#include "registration/cpu.h"
#include "registration/python/bindings.h"
#include "registration/python/described.h"

namespace torchops {
namespace {

namespace py = pybind11;
using namespace py::literals;

Argument take_argument(const char* name, Parameter::Type type, py::handle value,
                       DescribedTensors& tensors) {
  if (value.is_none()) return {};
  Argument argument{.name = name, .is_list = type == Parameter::kTensors};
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
  } else {
    argument.number = value.cast<double>();
  }
  return argument;
}

// `values` has all of the op's arguments, in order.
void check_call(const std::string& name, const py::list& values) {
  const Op& op = op_named(name);
  DescribedTensors tensors;
  Arguments arguments;
  for (size_t i = 0; const Parameter& parameter : op.parameters) {
    arguments[parameter.meaning] =
        take_argument(parameter.name.c_str(), parameter.type, values[i++], tensors);
  }
  const CheckedCall passed(op, arguments, tensors);
}

using Named = std::pair<std::string, py::object>;

// One parameter, then its gradient and its states.
void check_slot(const std::string& op, const std::vector<Named>& operands, const Named& copy) {
  DescribedTensors tensors;
  Arguments arguments;
  const auto take = [&](const Named& named) {
    return take_argument(named.first.c_str(), Parameter::kTensor, named.second, tensors);
  };
  for (size_t i = 0; i < operands.size(); ++i) arguments.at(kParams + i) = take(operands[i]);
  arguments[kCopies] = take(copy);
  Call(op.c_str(), arguments, tensors).finish();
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
    const std::vector<std::string> states(declared.states,
                                          declared.states + declared.state_count());
    const std::vector<bool> never_negative(declared.never_negative,
                                           declared.never_negative + states.size());
    all.append(py::make_tuple(declared.name, states, never_negative, declared.fine_codes, inputs,
                              declared.op, declared.measure_op, declared.finish_op,
                              declared.factored));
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
    const char* actions[] = {"step", "measure", "finish", "norm", "check", "packed", "list"};
    all.append(py::make_tuple(op.name, op.schema, op.rule, actions[int(op.action)], meanings));
  }
  return all;
}

py::dict ranges() {
  return py::dict("any"_a = exported(kAny), "non_negative"_a = exported(kNonNegative),
                  "rate"_a = exported(kRate), "positive"_a = exported(kPositive),
                  "bound"_a = exported(kBound), "step"_a = exported(kStep),
                  "finite"_a = exported(kFinite));
}

}  // namespace

void bind_core(pybind11::module_& module) {
  module.def("rules", &rules);
  module.def("optimizer_ops", &ops);
  module.def("ranges", &ranges);
  module.def("register_kernel", [](const std::string& op, const std::string& dispatch_key) {
    register_host_kernel(dispatch_key, op, raise_in_python);
  });
  py::class_<Described>(module, "Described")
      .def(py::init<std::vector<int64_t>, std::vector<int64_t>, std::string, std::string,
                    std::string, int32_t, uintptr_t, bool, int64_t, int64_t>());
  module.def("check_call", &check_call);
  module.def("check_slot", &check_slot);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("supported_instruction_sets", &cpu::supported_instruction_sets);
  module.def("use_instruction_set", &cpu::use_instruction_set);
}

}  // namespace torchops
