#include "registration/schemas.h"

namespace torchops {

std::vector<std::string> optimizer_schemas() {
  const std::string moments =
      "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
      "Tensor(d!)[] steps, Tensor lr, Tensor beta1, Tensor beta2, Tensor eps, Tensor weight_decay";
  const std::string options =
      "bool maximize=False, Tensor? grad_scale=None, Tensor? found_inf=None, "
      "Tensor? grad_norm=None, float max_grad_norm=0., Tensor(e!)[]? master_params=None, "
      "int[]? rounding_keys=None";
  const std::string lamb_options =
      "bool bias_correction=True, bool eps_inside_sqrt=False, float max_coeff=10., "
      "float min_coeff=0.01, " +
      options;
  const std::string single_adam =
      "(SymInt step, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool bias_correction, Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, "
      "Tensor(c!) exp_avg_sq, bool adamw_mode=True) -> ()";
  return {
      "fused_adam_(" + moments + ", *, bool adam_w_mode=True, bool bias_correction=True, " +
          options + ") -> ()",
      "fused_lion_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
      "Tensor(d!)[] steps, Tensor lr, Tensor beta1, Tensor beta2, Tensor weight_decay, *, " +
          options + ") -> ()",
      "fused_lamb_(" + moments + ", *, " + lamb_options + ") -> Tensor",
      "grad_norm(Tensor[] grads, *, Tensor? grad_scale=None) -> Tensor",

      // fused_lamb_ in two halves, for shards: the caller sums the first's result over ranks.
      "_lamb_moments_(" + moments + ", *, " + lamb_options + ") -> Tensor",
      "_lamb_apply_(" + moments + ", Tensor squared_norms, *, " + lamb_options + ") -> Tensor",

      // DeepSpeed's argument order.
      "multi_tensor_adam(int chunk_size, Tensor noop_flag, Tensor[] grads, Tensor(a!)[] params, "
      "Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, float lr, float beta1, float beta2, "
      "float eps, SymInt step, int adam_w_mode, int bias_correction, float weight_decay) -> ()",
      "multi_tensor_lion(int chunk_size, Tensor noop_flag, Tensor[] grads, Tensor(a!)[] params, "
      "Tensor(b!)[] exp_avgs, float lr, float beta1, float beta2, SymInt step, "
      "float weight_decay) -> ()",
      "lamb(Tensor(a!) p, Tensor(b!) p_copy, Tensor(c!) exp_avg, Tensor(d!) exp_avg_sq, "
      "Tensor grad, float lr, float beta1, float beta2, float max_coeff, float min_coeff, "
      "float eps, float grad_scale, SymInt step, int eps_mode, int bias_correction, "
      "float weight_decay) -> Tensor",
      "adam_update" + single_adam,
      "adam_rollback" + single_adam,
  };
}

// Refuses what a fused op would, and changes nothing. It claims to write `gate`, so that a compiler
// keeps it, and runs it before whatever reads that.
std::string check_step_schema() {
  return "_check_step_(Tensor(z!) gate, Tensor[] params, Tensor[] grads, Tensor[]? exp_avgs, "
         "Tensor[]? exp_avg_sqs, Tensor[]? steps, Tensor[]? master_params, int[]? rounding_keys, "
         "Tensor? lr=None, Tensor? beta1=None, Tensor? beta2=None, Tensor? eps=None, "
         "Tensor? weight_decay=None) -> ()";
}

}  // namespace torchops
