// The ops with DeepSpeed's argument order: one step for the whole call, hyperparameters as numbers.
#include "ops/entries/entries.h"

namespace torchops {
namespace {

StepInputs number_inputs(const Call& call, double lr, double beta1, double beta2, double eps,
                         double weight_decay, int64_t step) {
  return {.lr = {call.number("lr", lr, Range::kRate)},
          .beta1 = {call.number("beta1", beta1, Range::kBeta)},
          .beta2 = {call.number("beta2", beta2, Range::kBeta)},
          .eps = {call.number("eps", eps, Range::kNonNegative)},
          .weight_decay = {call.number("weight_decay", weight_decay, Range::kNonNegative)},
          .step = call.number("step", static_cast<double>(step), Range::kStep)};
}

bool is_on(const Call& call, const char* name, int64_t value) {
  return call.number(name, static_cast<double>(value), Range::kSwitch) != 0;
}

BatchArguments one_tensor(const Tensor& param, const Tensor& grad, const Tensor& exp_avg,
                          const Tensor& exp_avg_sq) {
  return {.params = {"param", param},
          .grads = {"grad", grad},
          .exp_avgs = {"exp_avg", exp_avg},
          .exp_avg_sqs = {"exp_avg_sq", exp_avg_sq}};
}

// Refuses a step that destroyed what rolling it back would need.
void expect_invertible(const char* op, const Format& format, const StepInputs& inputs) {
  const std::pair<Role, const char*> stored[] = {
      {kWeight, "param"}, {kExpAvg, "exp_avg"}, {kExpAvgSq, "exp_avg_sq"}};
  for (const auto& [role, name] : stored) {
    if (is_16_bit(format.dtypes[role])) {
      refuse(op, {name}, "float32 or float64 (a step in 16 bits cannot be undone)",
             format.dtypes[role] == DType::kFloat16 ? "float16" : "bfloat16");
    }
  }
  // As the kernel will see them.
  const auto rounded = [&](double x) { return format.is_double() ? x : static_cast<float>(x); };
  for (const auto& [name, beta] : {std::pair{"beta1", inputs.beta1}, {"beta2", inputs.beta2}}) {
    if (rounded(beta.value) == 0) {
      refuse(op, {name}, "a number > 0 (a beta of 0 erases the moment)", number_text(beta.value));
    }
  }
  const double shrink = inputs.lr.value * inputs.weight_decay.value;
  if (inputs.decoupled_decay && rounded(shrink) == 1) {
    refuse(op, {"weight_decay"}, "lr * weight_decay other than 1 (it erases the parameter)",
           number_text(shrink));
  }
}

}  // namespace

void multi_tensor_adam(int64_t /*chunk_size*/, const Tensor& noop_flag, const Tensors& grads,
                       const Tensors& params, const Tensors& exp_avgs, const Tensors& exp_avg_sqs,
                       double lr, double beta1, double beta2, double eps, int64_t step,
                       int64_t adam_w_mode, int64_t bias_correction, double weight_decay) {
  Call call("multi_tensor_adam", {.params = {"params", params},
                                  .grads = {"grads", grads},
                                  .exp_avgs = {"exp_avgs", exp_avgs},
                                  .exp_avg_sqs = {"exp_avg_sqs", exp_avg_sqs}});
  StepInputs inputs = number_inputs(call, lr, beta1, beta2, eps, weight_decay, step);
  inputs.decoupled_decay = is_on(call, "adam_w_mode", adam_w_mode);
  inputs.bias_correction = is_on(call, "bias_correction", bias_correction);
  inputs.found_inf = call.flag("noop_flag", noop_flag);
  if (!call.empty()) backend().adam(call.batch(), inputs);
}

void multi_tensor_lion(int64_t /*chunk_size*/, const Tensor& noop_flag, const Tensors& grads,
                       const Tensors& params, const Tensors& exp_avgs, double lr, double beta1,
                       double beta2, int64_t step, double weight_decay) {
  Call call("multi_tensor_lion", {.params = {"params", params},
                                  .grads = {"grads", grads},
                                  .exp_avgs = {"exp_avgs", exp_avgs}});
  StepInputs inputs = number_inputs(call, lr, beta1, beta2, 0, weight_decay, step);
  inputs.found_inf = call.flag("noop_flag", noop_flag);
  if (!call.empty()) backend().lion(call.batch(), inputs);
}

Tensor lamb(const Tensor& p, const Tensor& p_copy, const Tensor& exp_avg, const Tensor& exp_avg_sq,
            const Tensor& grad, double lr, double beta1, double beta2, double max_coeff,
            double min_coeff, double eps, double grad_scale, int64_t step, int64_t eps_mode,
            int64_t bias_correction, double weight_decay) {
  BatchArguments arguments = one_tensor(p, grad, exp_avg, exp_avg_sq);
  arguments.params.name = "p";
  arguments.copies = {"p_copy", p_copy};
  const Call call("lamb", arguments);
  StepInputs inputs = number_inputs(call, lr, beta1, beta2, eps, weight_decay, step);
  set_ratio_bounds(call, max_coeff, min_coeff, inputs);
  inputs.grad_scale = {call.number("grad_scale", grad_scale, Range::kPositive)};
  inputs.eps_inside_sqrt = !is_on(call, "eps_mode", eps_mode);
  inputs.bias_correction = is_on(call, "bias_correction", bias_correction);
  const auto ratio = call.output({1}, DType::kFloat32);
  backend().lamb(call.batch(), inputs, ratio.array);
  return ratio.tensor;
}

void adam_update(int64_t step, double lr, double beta1, double beta2, double eps,
                 double weight_decay, bool bias_correction, const Tensor& param, const Tensor& grad,
                 const Tensor& exp_avg, const Tensor& exp_avg_sq, bool adamw_mode) {
  const Call call("adam_update", one_tensor(param, grad, exp_avg, exp_avg_sq));
  StepInputs inputs = number_inputs(call, lr, beta1, beta2, eps, weight_decay, step);
  inputs.decoupled_decay = adamw_mode;
  inputs.bias_correction = bias_correction;
  backend().adam(call.batch(), inputs);
}

void adam_rollback(int64_t step, double lr, double beta1, double beta2, double eps,
                   double weight_decay, bool bias_correction, const Tensor& param,
                   const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq,
                   bool adamw_mode) {
  const Call call("adam_rollback", one_tensor(param, grad, exp_avg, exp_avg_sq));
  StepInputs inputs = number_inputs(call, lr, beta1, beta2, eps, weight_decay, step);
  inputs.decoupled_decay = adamw_mode;
  inputs.bias_correction = bias_correction;
  const Batch& batch = call.batch();
  expect_invertible(call.op(), batch.slots[0].format, inputs);
  if (!backend().all_finite(batch)) {
    refuse(call.op(), {"grad, param and moments"},
           "finite values (a step that met inf or NaN cannot be undone)", "inf or NaN");
  }
  backend().adam_rollback(batch, inputs);
}

}  // namespace torchops
