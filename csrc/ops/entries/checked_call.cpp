#include "ops/entries/ops.h"
#include "ops/entries/packed_call.h"

namespace torchops {
namespace {

int checked_rule(const Op& op, const Arguments& arguments) {
  if (!arguments[kRuleNumber]) return op.rule;
  const Range rules{"the number of a rule", 0, kRuleCount - 1};
  return static_cast<int>(checked(op.name.c_str(), {"rule"}, arguments[kRuleNumber].number, rules));
}

// Gives the arguments of _check_step_ the places and names that they have in the rule's own op.
const Arguments& as_for_its_rule(const Op& op, Arguments& arguments) {
  if (op.action != Action::kCheck) return arguments;
  const int rule = checked_rule(op, arguments);
  for (int state = 0; state < kMaxStates; ++state) {
    if (Argument& list = arguments[kFirstState + state]) list.name = state_list_name(rule, state);
  }
  const std::vector<TensorHandle>& scalars = arguments[kScalars].tensors;
  for (int i = 0; i < std::min<int>(scalars.size(), declaration(rule).input_count()); ++i) {
    arguments[kFirstInput + i] = {declaration(rule).inputs[i].name, {scalars[i]}};
  }
  return arguments;
}

void take_rule_inputs(const Op& op, const Arguments& arguments, Call& call, StepInputs& inputs) {
  const Declaration& declared = declaration(inputs.rule);
  for (int i = 0; i < declared.input_count(); ++i) {
    const Input& input = declared.inputs[i];
    const Argument& given = arguments[kFirstInput + i];
    inputs.inputs[i] = given ? call.scalar(given, input.range) : Scalar{input.preset};
  }
  for (const Parameter& parameter : op.parameters) {
    if (!parameter.inverted) continue;
    double& value = inputs.inputs[parameter.meaning - kFirstInput].value;
    value = 1 - value;
  }
}

void expect_ordered(const char* op, const StepInputs& inputs) {
  const Declaration& declared = declaration(inputs.rule);
  for (int i = 0; i < declared.input_count(); ++i) {
    const Input& input = declared.inputs[i];
    if (!input.at_most) continue;
    const double value = inputs.inputs[i].value;
    const double bound = inputs.inputs[declared.find(input.at_most)].value;
    if (value > bound) {
      refuse(op, {input.name},
             "at most " + std::string(input.at_most) + " (" + number_text(bound) + ")",
             number_text(value));
    }
  }
}

void take_controls(const Arguments& arguments, Call& call, StepInputs& inputs) {
  inputs.maximize = arguments[kMaximize].number != 0;
  if (arguments[kStepNumber]) inputs.step = call.scalar(arguments[kStepNumber], kStep).value;
  if (arguments[kGradScale]) inputs.grad_scale = call.scalar(arguments[kGradScale], kPositive);
  if (arguments[kFoundInf]) inputs.found_inf = call.flag(arguments[kFoundInf]);
  if (!arguments[kMaxGradNorm]) return;
  inputs.max_grad_norm = call.scalar(arguments[kMaxGradNorm], kBound).value;
  if (arguments[kGradNorm] && inputs.max_grad_norm == 0) {
    refuse(call.op(), {"max_grad_norm"}, "a number > 0 beside grad_norm", "0");
  }
  if (!arguments[kGradNorm] && inputs.max_grad_norm > 0) {
    refuse(call.op(), {"grad_norm"}, "a tensor beside max_grad_norm", "None");
  }
  if (arguments[kGradNorm]) inputs.grad_norm = call.scalar(arguments[kGradNorm], kAny);
}

}  // namespace

CheckedCall::CheckedCall(const Op& op, Arguments& arguments, TensorSource& source)
    : call(arguments[kRuleNumber] ? "step" : op.name.c_str(), as_for_its_rule(op, arguments),
           source) {
  StepInputs inputs{.rule = checked_rule(op, arguments)};
  const bool packed = op.action == Action::kPackedStep;
  if (arguments[kLayout]) add_packed_members(call, arguments, inputs.rule);
  if (inputs.rule >= 0 && !packed) take_rule_inputs(op, arguments, call, inputs);
  take_controls(arguments, call, inputs);
  groups = packed ? packed_groups(call, arguments, inputs) : std::vector{inputs};
  if (inputs.rule >= 0) {
    for (const StepInputs& group : groups) expect_ordered(call.op(), group);
  }
  if (arguments[kSums]) sums = call.sums(arguments[kSums]);
  if (packed) {
    const Declaration& declared = declaration(inputs.rule);
    if (!declared.op) refuse(call.op(), {"rule"}, "one with a list op", declared.name);
    if (arguments[kReports]) {
      reports = call.reports(arguments[kReports]);
    } else if (declared.measure_op) {
      refuse(call.op(), {"reports"}, "a tensor", "None");
    }
  }
  call.finish();
  if (op.own_check) op.own_check(call, inputs);
}

}  // namespace torchops
