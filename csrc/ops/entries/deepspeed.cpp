// The ops with DeepSpeed's argument order: one step for the whole call, hyperparameters as numbers.
#include "ops/entries/ops.h"

namespace torchops {
namespace {

// Refuses a step that destroyed what rolling it back would need.
void expect_invertible(const Call& call, const StepInputs& inputs) {
  const Format& format = call.workload().slots[0].format;
  const std::pair<Role, const char*> stored[] = {
      {kWeight, "param"}, {kState0, "exp_avg"}, {kState1, "exp_avg_sq"}};
  for (const auto& [role, name] : stored) {
    if (is_16_bit(format.dtypes[role])) {
      refuse(call.op(), {name}, "float32 or float64 (a step in 16 bits cannot be undone)",
             name_of(format.dtypes[role]));
    }
  }
  const CallValues values = inputs.resolve();
  const Hyperparameters<AdamRollback> s = values;
  // As the kernel will see them.
  const auto rounded = [&](double x) { return format.is_double() ? x : static_cast<float>(x); };
  for (const auto& [name, beta] : {std::pair{"beta1", s["beta1"]}, {"beta2", s["beta2"]}}) {
    if (rounded(beta) == 0) {
      refuse(call.op(), {name}, "a number > 0 (a beta of 0 erases the moment)", number_text(beta));
    }
  }
  const double shrink = s["lr"] * s["weight_decay"];
  if (s["adam_w_mode"] && rounded(shrink) == 1) {
    refuse(call.op(), {"weight_decay"}, "lr * weight_decay other than 1 (it erases the parameter)",
           number_text(shrink));
  }
}

}  // namespace

std::vector<Op> ops_in_deepspeeds_order() {
  const Op::Aliases aliases = {{"p", "params"},
                               {"param", "params"},
                               {"grad", "grads"},
                               {"exp_avg", "exp_avgs"},
                               {"exp_avg_sq", "exp_avg_sqs"},
                               {"p_copy", "copies"},
                               {"noop_flag", "found_inf"},
                               {"adamw_mode", "adam_w_mode"},
                               {"eps_mode", "!eps_inside_sqrt"}};
  const auto op = [&](const std::string& schema, const char* rule, Op::Check check = nullptr) {
    return Op(schema, rule_named(rule), Action::kStep, aliases, check);
  };
  const std::string single_adam =
      "(SymInt step, float lr, float beta1, float beta2, float eps, float weight_decay, "
      "bool bias_correction, Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, "
      "Tensor(c!) exp_avg_sq, bool adamw_mode=True) -> ()";
  return {
      op("multi_tensor_adam(int chunk_size, Tensor noop_flag, Tensor[] grads, Tensor(a!)[] params, "
         "Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, float lr, float beta1, float beta2, "
         "float eps, SymInt step, int adam_w_mode, int bias_correction, float weight_decay) -> ()",
         "adam"),
      op("multi_tensor_lion(int chunk_size, Tensor noop_flag, Tensor[] grads, Tensor(a!)[] params, "
         "Tensor(b!)[] exp_avgs, float lr, float beta1, float beta2, SymInt step, "
         "float weight_decay) -> ()",
         "lion"),
      op("lamb(Tensor(a!) p, Tensor(b!) p_copy, Tensor(c!) exp_avg, Tensor(d!) exp_avg_sq, "
         "Tensor grad, float lr, float beta1, float beta2, float max_coeff, float min_coeff, "
         "float eps, float grad_scale, SymInt step, int eps_mode, int bias_correction, "
         "float weight_decay) -> Tensor",
         "lamb"),
      op("adam_update" + single_adam, "adam"),
      op("adam_rollback" + single_adam, "adam_rollback", expect_invertible),
  };
}

}  // namespace torchops
