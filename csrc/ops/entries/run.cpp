#include "ops/entries/run.h"

#include <algorithm>

#include "ops/entries/tensors.h"

namespace torchops {
namespace {

// Not torch's conversion to std::string, which leaks in the headers before 2.14.
std::string take_text(StringHandle handle) {
  const char* data = "";
  size_t length = 0;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  std::string text(data, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

Argument take_argument(const Parameter& parameter, StableIValue value, TorchTensors& owner) {
  using torch::stable::detail::to;
  if (parameter.optional) {
    const auto given = to<std::optional<StableIValue>>(value);
    if (!given) return {};
    value = *given;
  }
  Argument argument{.name = parameter.name.c_str(), .is_written = parameter.is_written};
  switch (parameter.type) {
    case Parameter::kTensor:
    case Parameter::kTensors: {
      argument.is_list = parameter.type == Parameter::kTensors;
      const auto list =
          argument.is_list ? to<std::vector<Handle>>(value) : std::vector{to<Handle>(value)};
      owner.own(list);
      argument.tensors.assign(list.begin(), list.end());
      break;
    }
    case Parameter::kText:
      argument.texts = {take_text(to<StringHandle>(value))};
      break;
    case Parameter::kTexts:
      std::ranges::transform(to<std::vector<StringHandle>>(value),
                             std::back_inserter(argument.texts), take_text);
      break;
    case Parameter::kIntegers:
      argument.integers = to<std::vector<int64_t>>(value);
      break;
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

std::optional<Tensor> act(const Op& op, const Arguments& arguments, const CheckedCall& checked) {
  const Call& call = checked.call;
  const auto step = [&](Passes passes, Array sums, Array reports) {
    if (!call.empty()) backend().step(call.workload(), checked.groups, passes, sums, reports);
  };
  if (op.action == Action::kCheck) return std::nullopt;
  if (op.action == Action::kNorm) {
    const Output norm(call, {}, call.sum_dtype());
    call.empty() ? norm.array.set(0, 0)
                 : backend().grad_norm(call.workload(), checked.groups[0].grad_scale, norm.array);
    return norm.tensor;
  }
  if (op.action != Action::kStep) {
    if (!call.empty()) backend().convert(call.workload());
    return std::nullopt;
  }
  if (arguments[kLayout]) {
    if (arguments[kGrads]) step(Passes::kWhole, {}, checked.reports);
    return std::nullopt;
  }
  if (arguments[kNormsOnly].number) {
    const Output measured(call, {call.size(), 2}, call.sum_dtype());
    step(Passes::kMeasure, measured.array, {});
    return measured.tensor;
  }
  if (declaration(checked.rule).two_passes) {
    const Output reports(call, {call.size()}, DType::kFloat32);
    step(arguments[kSums] ? Passes::kFinish : Passes::kWhole, checked.sums, reports.array);
    return reports.tensor;
  }
  if (!call.empty() && !backend().passes_probe(call.workload(), checked.groups[0])) {
    refuse(call.op(), {"grad, param and moments"},
           "finite values (a step that met inf or NaN cannot be undone)", "inf or NaN");
  }
  step(Passes::kWhole, {}, {});
  // fused_step_ has one schema for every rule.
  return arguments[kRule] ? std::optional(Output(call, {0}, DType::kFloat32).tensor) : std::nullopt;
}

}  // namespace

void run_op(const Op& op, StableIValue* stack) {
  TorchTensors tensors;
  Arguments arguments;
  for (size_t i = 0; i < op.parameters.size(); ++i) {
    arguments[op.parameters[i].meaning] = take_argument(op.parameters[i], stack[i], tensors);
  }
  const CheckedCall checked(op, arguments, tensors);
  if (const auto result = act(op, arguments, checked))
    stack[0] = torch::stable::detail::from(*result);
}

}  // namespace torchops
