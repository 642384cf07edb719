#include <algorithm>

#include "ops/entries/ops.h"
#include "ops/entries/packed_call.h"

namespace torchops {
namespace {

int checked_rule(const Op& op, const Arguments& arguments) {
  if (!arguments[kRuleNumber]) return op.rule;
  const Range rules{"the number of a rule", 0, kRuleCount - 1};
  return static_cast<int>(checked(op.name.c_str(), {"rule"}, arguments[kRuleNumber].number, rules));
}

const Op& op_that_is_meant(const Op& called, const Arguments& arguments) {
  if (called.action != Action::kListStep) return called;
  const std::vector<Op>& ops = optimizer_ops();
  const auto takes_counts = [](const Op& op) {
    return op.rule >= 0 && std::ranges::count(op.parameters, kSteps, &Parameter::meaning) > 0;
  };
  // The list ops come first in the table.
  const Range numbers{"the number of a list op", 0, std::ranges::count_if(ops, takes_counts) - 1.0};
  return ops[static_cast<int>(
      checked(called.name.c_str(), {"op"}, arguments[kOpNumber].number, numbers))];
}

// Gives the arguments of _list_step_ and _check_step_ the places and names that they have in the
// rule's own op.
const Arguments& as_for_its_rule(const Op& op, Arguments& arguments) {
  if (arguments[kLayout] || !(arguments[kScalars] || arguments[kStates])) {
    return arguments;
  }
  const char* name = op.name.c_str();
  const int rule = checked_rule(op, arguments);
  const Declaration& declared = declaration(rule);
  if (const Argument& states = arguments[kStates]) {
    const size_t count = arguments[kParams].tensors.size();
    expect_length(name, states.name, states.tensors.size(), count * declared.state_count(),
                  "the rule's states for each parameter");
    for (int state = 0; state < declared.state_count(); ++state) {
      const auto first = states.tensors.begin() + state * count;
      arguments[kFirstState + state] = {state_list_name(rule, state), {first, first + count}, true};
    }
  }
  const std::span inputs(declared.inputs, declared.input_count());
  const size_t scalar_count = std::ranges::count(inputs, Input::kScalar, &Input::kind);
  if (const Argument& scalars = arguments[kScalars]) {
    expect_length(name, scalars.name, scalars.tensors.size(), scalar_count, "the rule's");
    for (size_t i = 0; i < scalar_count; ++i) {
      arguments[kFirstInput + i] = {inputs[i].name, {scalars.tensors[i]}};
    }
  }
  if (const Argument& numbers = arguments[kNumbers]) {
    expect_length(name, numbers.name, numbers.numbers.size(), inputs.size() - scalar_count,
                  "the rule's");
    for (size_t i = scalar_count; i < inputs.size(); ++i) {
      arguments[kFirstInput + i] = {.name = inputs[i].name,
                                    .number = numbers.numbers[i - scalar_count]};
    }
  }
  if (const bool needs_sums = op.action == Action::kFinish; needs_sums != bool(arguments[kSums])) {
    refuse(name, {"squared_norms"}, needs_sums ? "a tensor" : "None", needs_sums ? "None" : "one");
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

CheckedCall::CheckedCall(const Op& called, Arguments& arguments, TensorSource& source)
    : op(op_that_is_meant(called, arguments)),
      call(arguments[kRuleNumber] ? "step" : op.name.c_str(), as_for_its_rule(op, arguments),
           source) {
  StepInputs inputs{.rule = checked_rule(op, arguments)};
  const bool packed = bool(arguments[kSettings]);
  if (inputs.rule >= 0 && op.action != Action::kCheck) {
    if (const bool needed = declaration(inputs.rule).factored;
        needed != bool(arguments[kStatistics])) {
      refuse(call.op(), {"statistics"}, needed ? "a list" : "None", needed ? "None" : "one");
    }
  }
  if (arguments[kLayout]) add_packed_members(call, arguments, inputs.rule);
  if (inputs.rule >= 0 && !packed) take_rule_inputs(op, arguments, call, inputs);
  take_controls(arguments, call, inputs);
  groups = packed ? packed_groups(call, arguments, inputs) : std::vector{inputs};
  if (inputs.rule >= 0) {
    for (const StepInputs& group : groups) expect_ordered(call.op(), group);
  }
  if (arguments[kSums]) sums = call.sums(arguments[kSums]);
  if (op.action == Action::kPackedStep) {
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
