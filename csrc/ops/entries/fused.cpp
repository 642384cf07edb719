// Our own ops: whole lists, a count for each parameter, hyperparameters in tensors.
#include "ops/entries/entries.h"

namespace torchops {
namespace {

// Null where absent.
struct Hyperparameters {
  const Tensor *lr, *beta1, *beta2, *eps, *weight_decay;

  StepInputs read(Call& call) const {
    const auto scalar = [&](const char* name, const Tensor* tensor, Range range) {
      return tensor ? call.scalar(name, *tensor, range) : Scalar{};
    };
    return {.lr = scalar("lr", lr, Range::kRate),
            .beta1 = scalar("beta1", beta1, Range::kBeta),
            .beta2 = scalar("beta2", beta2, Range::kBeta),
            .eps = scalar("eps", eps, Range::kNonNegative),
            .weight_decay = scalar("weight_decay", weight_decay, Range::kNonNegative)};
  }
};

BatchArguments with_options(BatchArguments arguments, const std::optional<Tensors>& master_params,
                            const std::optional<std::vector<int64_t>>& rounding_keys) {
  if (master_params) arguments.masters = {"master_params", *master_params};
  if (rounding_keys) arguments.rounding_keys = &*rounding_keys;
  return arguments;
}

// The checked arguments that all fused_* ops have in common.
struct FusedStep {
  Call call;
  StepInputs inputs;

  FusedStep(const char* op, const BatchArguments& lists, const Hyperparameters& hyper,
            TORCHOPS_STEP_OPTIONS)
      : call(op, with_options(lists, master_params, rounding_keys)), inputs(hyper.read(call)) {
    inputs.maximize = maximize;
    if (grad_scale) inputs.grad_scale = call.scalar("grad_scale", *grad_scale, Range::kPositive);
    if (found_inf) inputs.found_inf = call.flag("found_inf", *found_inf);
    inputs.max_grad_norm = call.number("max_grad_norm", max_grad_norm, Range::kBound);
    if (grad_norm && max_grad_norm == 0) {
      refuse(op, {"max_grad_norm"}, "a number > 0 beside grad_norm", "0");
    }
    if (!grad_norm && max_grad_norm > 0) {
      refuse(op, {"grad_norm"}, "a tensor beside max_grad_norm", "None");
    }
    if (grad_norm) inputs.grad_norm = call.scalar("grad_norm", *grad_norm, Range::kAny);
  }
};

#define TORCHOPS_PASS_STEP_OPTIONS \
  maximize, grad_scale, found_inf, grad_norm, max_grad_norm, master_params, rounding_keys
#define TORCHOPS_PASS_MOMENT_ARGUMENTS \
  params, grads, exp_avgs, exp_avg_sqs, steps, lr, beta1, beta2, eps, weight_decay
#define TORCHOPS_PASS_LAMB_OPTIONS bias_correction, eps_inside_sqrt, max_coeff, min_coeff

FusedStep moment_step(const char* op, TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_STEP_OPTIONS) {
  return {op,
          {.params = {"params", params},
           .grads = {"grads", grads},
           .exp_avgs = {"exp_avgs", exp_avgs},
           .exp_avg_sqs = {"exp_avg_sqs", exp_avg_sqs},
           .steps = {"steps", steps}},
          {&lr, &beta1, &beta2, &eps, &weight_decay},
          TORCHOPS_PASS_STEP_OPTIONS};
}

FusedStep lamb_step(const char* op, TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_LAMB_OPTIONS,
                    TORCHOPS_STEP_OPTIONS) {
  FusedStep step = moment_step(op, TORCHOPS_PASS_MOMENT_ARGUMENTS, TORCHOPS_PASS_STEP_OPTIONS);
  step.inputs.bias_correction = bias_correction;
  step.inputs.eps_inside_sqrt = eps_inside_sqrt;
  set_ratio_bounds(step.call, max_coeff, min_coeff, step.inputs);
  return step;
}

}  // namespace

void set_ratio_bounds(const Call& call, double max_coeff, double min_coeff, StepInputs& inputs) {
  inputs.max_coeff = call.number("max_coeff", max_coeff, Range::kBound);
  inputs.min_coeff = call.number("min_coeff", min_coeff, Range::kNonNegative);
  if (min_coeff > max_coeff) {
    refuse(call.op(), {"min_coeff"}, "at most max_coeff (" + number_text(max_coeff) + ")",
           number_text(min_coeff));
  }
}

void fused_adam_(TORCHOPS_MOMENT_ARGUMENTS, bool adam_w_mode, bool bias_correction,
                 TORCHOPS_STEP_OPTIONS) {
  auto [call, inputs] =
      moment_step("fused_adam_", TORCHOPS_PASS_MOMENT_ARGUMENTS, TORCHOPS_PASS_STEP_OPTIONS);
  inputs.decoupled_decay = adam_w_mode;
  inputs.bias_correction = bias_correction;
  if (!call.empty()) backend().adam(call.batch(), inputs);
}

void fused_lion_(const Tensors& params, const Tensors& grads, const Tensors& exp_avgs,
                 const Tensors& steps, const Tensor& lr, const Tensor& beta1, const Tensor& beta2,
                 const Tensor& weight_decay, TORCHOPS_STEP_OPTIONS) {
  const auto [call, inputs] =
      FusedStep("fused_lion_",
                {.params = {"params", params},
                 .grads = {"grads", grads},
                 .exp_avgs = {"exp_avgs", exp_avgs},
                 .steps = {"steps", steps}},
                {&lr, &beta1, &beta2, nullptr, &weight_decay}, TORCHOPS_PASS_STEP_OPTIONS);
  if (!call.empty()) backend().lion(call.batch(), inputs);
}

Tensor fused_lamb_(TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_LAMB_OPTIONS, TORCHOPS_STEP_OPTIONS) {
  const auto [call, inputs] = lamb_step("fused_lamb_", TORCHOPS_PASS_MOMENT_ARGUMENTS,
                                        TORCHOPS_PASS_LAMB_OPTIONS, TORCHOPS_PASS_STEP_OPTIONS);
  const auto ratios = call.output({call.size()}, DType::kFloat32);
  if (!call.empty()) backend().lamb(call.batch(), inputs, ratios.array);
  return ratios.tensor;
}

Tensor lamb_moments_(TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_LAMB_OPTIONS, TORCHOPS_STEP_OPTIONS) {
  const auto [call, inputs] = lamb_step("_lamb_moments_", TORCHOPS_PASS_MOMENT_ARGUMENTS,
                                        TORCHOPS_PASS_LAMB_OPTIONS, TORCHOPS_PASS_STEP_OPTIONS);
  const auto norms = call.output({call.size(), 2}, call.norm_dtype());
  if (!call.empty()) backend().lamb_moments(call.batch(), inputs, norms.array);
  return norms.tensor;
}

Tensor lamb_apply_(TORCHOPS_MOMENT_ARGUMENTS, const Tensor& squared_norms, TORCHOPS_LAMB_OPTIONS,
                   TORCHOPS_STEP_OPTIONS) {
  auto [call, inputs] = lamb_step("_lamb_apply_", TORCHOPS_PASS_MOMENT_ARGUMENTS,
                                  TORCHOPS_PASS_LAMB_OPTIONS, TORCHOPS_PASS_STEP_OPTIONS);
  const Array norms = call.norms("squared_norms", squared_norms, {call.size(), 2});
  const auto ratios = call.output({call.size()}, DType::kFloat32);
  if (!call.empty()) backend().lamb_apply(call.batch(), inputs, norms, ratios.array);
  return ratios.tensor;
}

Tensor grad_norm(const Tensors& grads, const OptionalTensor& grad_scale) {
  Call call("grad_norm", {.grads = {"grads", grads}});
  const Scalar scale =
      grad_scale ? call.scalar("grad_scale", *grad_scale, Range::kPositive) : Scalar{1};
  const auto norm = call.output({}, call.norm_dtype());
  if (call.empty()) {
    norm.array.set(0, 0);
  } else {
    backend().grad_norm(call.batch(), scale, norm.array);
  }
  return norm.tensor;
}

void check_step_(const Tensor& /*gate*/, const Tensors& params, const Tensors& grads,
                 const OptionalTensors& exp_avgs, const OptionalTensors& exp_avg_sqs,
                 const OptionalTensors& steps, const OptionalTensors& master_params,
                 const std::optional<std::vector<int64_t>>& rounding_keys, const OptionalTensor& lr,
                 const OptionalTensor& beta1, const OptionalTensor& beta2,
                 const OptionalTensor& eps, const OptionalTensor& weight_decay) {
  const auto list = [](const char* name, const OptionalTensors& tensors) {
    return tensors ? Operands(name, *tensors) : Operands();
  };
  const auto given = [](const OptionalTensor& tensor) { return tensor ? &*tensor : nullptr; };
  Call call("step", with_options({.params = {"params", params},
                                  .grads = {"grads", grads},
                                  .exp_avgs = list("exp_avgs", exp_avgs),
                                  .exp_avg_sqs = list("exp_avg_sqs", exp_avg_sqs),
                                  .steps = list("steps", steps)},
                                 master_params, rounding_keys));
  Hyperparameters{given(lr), given(beta1), given(beta2), given(eps), given(weight_decay)}.read(
      call);
  call.batch();
}

}  // namespace torchops
