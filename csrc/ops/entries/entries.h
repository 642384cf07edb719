// The optimizer ops, with the arguments of their schemas. They check, and then hand the work to
// backend(). The CPU and the CUDA library each link their own copy of these and their own
// backend().
#pragma once

#include "ops/common/backend.h"
#include "ops/entries/call.h"

namespace torchops {

Backend& backend();

using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::optional<Tensors>;

// The keyword arguments that close every fused_* schema.
#define TORCHOPS_STEP_OPTIONS                                                       \
  bool maximize, const OptionalTensor &grad_scale, const OptionalTensor &found_inf, \
      const OptionalTensor &grad_norm, double max_grad_norm,                        \
      const std::optional<Tensors>&master_params,                                   \
      const std::optional<std::vector<int64_t>>&rounding_keys

// The arguments that open the schemas of Adam and LAMB.
#define TORCHOPS_MOMENT_ARGUMENTS                                                              \
  const Tensors &params, const Tensors &grads, const Tensors &exp_avgs,                        \
      const Tensors &exp_avg_sqs, const Tensors &steps, const Tensor &lr, const Tensor &beta1, \
      const Tensor &beta2, const Tensor &eps, const Tensor &weight_decay

#define TORCHOPS_LAMB_OPTIONS \
  bool bias_correction, bool eps_inside_sqrt, double max_coeff, double min_coeff

void fused_adam_(TORCHOPS_MOMENT_ARGUMENTS, bool adam_w_mode, bool bias_correction,
                 TORCHOPS_STEP_OPTIONS);
void fused_lion_(const Tensors& params, const Tensors& grads, const Tensors& exp_avgs,
                 const Tensors& steps, const Tensor& lr, const Tensor& beta1, const Tensor& beta2,
                 const Tensor& weight_decay, TORCHOPS_STEP_OPTIONS);
Tensor fused_lamb_(TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_LAMB_OPTIONS, TORCHOPS_STEP_OPTIONS);
Tensor lamb_moments_(TORCHOPS_MOMENT_ARGUMENTS, TORCHOPS_LAMB_OPTIONS, TORCHOPS_STEP_OPTIONS);
Tensor lamb_apply_(TORCHOPS_MOMENT_ARGUMENTS, const Tensor& squared_norms, TORCHOPS_LAMB_OPTIONS,
                   TORCHOPS_STEP_OPTIONS);
Tensor grad_norm(const Tensors& grads, const OptionalTensor& grad_scale);
void check_step_(const Tensor& gate, const Tensors& params, const Tensors& grads,
                 const OptionalTensors& exp_avgs, const OptionalTensors& exp_avg_sqs,
                 const OptionalTensors& steps, const OptionalTensors& master_params,
                 const std::optional<std::vector<int64_t>>& rounding_keys, const OptionalTensor& lr,
                 const OptionalTensor& beta1, const OptionalTensor& beta2,
                 const OptionalTensor& eps, const OptionalTensor& weight_decay);

void multi_tensor_adam(int64_t chunk_size, const Tensor& noop_flag, const Tensors& grads,
                       const Tensors& params, const Tensors& exp_avgs, const Tensors& exp_avg_sqs,
                       double lr, double beta1, double beta2, double eps, int64_t step,
                       int64_t adam_w_mode, int64_t bias_correction, double weight_decay);
void multi_tensor_lion(int64_t chunk_size, const Tensor& noop_flag, const Tensors& grads,
                       const Tensors& params, const Tensors& exp_avgs, double lr, double beta1,
                       double beta2, int64_t step, double weight_decay);
Tensor lamb(const Tensor& p, const Tensor& p_copy, const Tensor& exp_avg, const Tensor& exp_avg_sq,
            const Tensor& grad, double lr, double beta1, double beta2, double max_coeff,
            double min_coeff, double eps, double grad_scale, int64_t step, int64_t eps_mode,
            int64_t bias_correction, double weight_decay);
void adam_update(int64_t step, double lr, double beta1, double beta2, double eps,
                 double weight_decay, bool bias_correction, const Tensor& param, const Tensor& grad,
                 const Tensor& exp_avg, const Tensor& exp_avg_sq, bool adamw_mode);
void adam_rollback(int64_t step, double lr, double beta1, double beta2, double eps,
                   double weight_decay, bool bias_correction, const Tensor& param,
                   const Tensor& grad, const Tensor& exp_avg, const Tensor& exp_avg_sq,
                   bool adamw_mode);

// Checks LAMB's bounds on the trust ratio and puts them into `inputs`.
void set_ratio_bounds(const Call& call, double max_coeff, double min_coeff, StepInputs& inputs);

}  // namespace torchops
