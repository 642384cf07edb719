#include "ops/entries/run.h"

#include "ops/entries/tensors.h"

namespace torchops {
namespace {

template <class T>
std::optional<T> unbox(const Parameter& parameter, StableIValue value) {
  using torch::stable::detail::to;
  return parameter.optional ? to<std::optional<T>>(value) : to<T>(value);
}

Argument take_argument(const Parameter& parameter, StableIValue value, TorchTensors& owner) {
  using torch::stable::detail::to;
  Argument argument{parameter.name.c_str()};
  switch (parameter.type) {
    case Parameter::kTensor: {
      const auto tensor = unbox<Handle>(parameter, value);
      if (!tensor) return {};
      owner.own({&*tensor, 1});
      argument.tensors = {*tensor};
      break;
    }
    case Parameter::kTensors: {
      const auto list = unbox<std::vector<Handle>>(parameter, value);
      if (!list) return {};
      owner.own(*list);
      argument.tensors.assign(list->begin(), list->end());
      argument.is_list = true;
      break;
    }
    case Parameter::kIntegers: {
      auto list = unbox<std::vector<int64_t>>(parameter, value);
      if (!list) return {};
      argument.integers = std::move(*list);
      break;
    }
    case Parameter::kFloats:
      argument.numbers = to<std::vector<double>>(value);
      break;
    case Parameter::kFloat:
      argument.number = to<double>(value);
      break;
    case Parameter::kInteger:
      argument.number = static_cast<double>(to<int64_t>(value));
      break;
    case Parameter::kBool:
      argument.number = to<bool>(value);
  }
  return argument;
}

struct Output {
  Tensor tensor;
  Array array;

  Output(const Call& call, const std::vector<int64_t>& shape, DType dtype)
      : tensor(allocate_tensor(
            shape,
            dtype == DType::kFloat64 ? aoti_torch_dtype_float64() : aoti_torch_dtype_float32(),
            call.device().is_cpu ? aoti_torch_device_type_cpu() : call.device().type,
            call.device().index)),
        array{tensor.mutable_data_ptr(), dtype} {}
};

std::optional<Tensor> act(const CheckedCall& checked) {
  const auto& [op, call, groups, sums, given_reports] = checked;
  const auto step = [&, &call = call, &groups = groups](Part part, Array sums, Array reports) {
    if (!call.empty()) backend().step(call.batch(), groups, part, sums, reports);
  };
  if (op.action == Action::kCheck) return std::nullopt;
  if (op.action == Action::kPackedStep) {
    step(Part::kWhole, {}, given_reports);
    return std::nullopt;
  }
  if (op.action == Action::kNorm) {
    const Output norm(call, {}, call.sum_dtype());
    if (call.empty()) {
      if (!call.device().is_cpu) refuse(call.op(), {"layout"}, "a row with a gradient", "none");
      norm.array.set(0, 0);
    } else {
      backend().grad_norm(call.batch(), groups[0].grad_scale, norm.array);
    }
    return norm.tensor;
  }
  if (op.action == Action::kMeasure) {
    const Output measured(call, {call.size(), 2}, call.sum_dtype());
    step(Part::kMeasure, measured.array, {});
    return measured.tensor;
  }
  if (declaration(op.rule).measure_op) {
    const Output reports(call, {call.size()}, DType::kFloat32);
    step(op.action == Action::kFinish ? Part::kFinish : Part::kWhole, sums, reports.array);
    return reports.tensor;
  }
  if (!call.empty() && !backend().passes_probe(call.batch(), groups[0])) {
    refuse(call.op(), {"grad, param and moments"},
           "finite values (a step that met inf or NaN cannot be undone)", "inf or NaN");
  }
  step(Part::kWhole, {}, {});
  return std::nullopt;
}

}  // namespace

void run_op(const Op& op, StableIValue* stack) {
  TorchTensors tensors;
  Arguments arguments;
  for (size_t i = 0; i < op.parameters.size(); ++i) {
    arguments[op.parameters[i].meaning] = take_argument(op.parameters[i], stack[i], tensors);
  }
  const CheckedCall checked(op, arguments, tensors);
  std::optional<Tensor> result = act(checked);
  if (!result && op.action == Action::kListStep) {  // its schema is the same for every rule
    result = Output(checked.call, {0}, DType::kFloat32).tensor;
  }
  if (result) stack[0] = torch::stable::detail::from(*result);
}

}  // namespace torchops
