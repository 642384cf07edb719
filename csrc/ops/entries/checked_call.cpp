#include <algorithm>

#include "ops/entries/ops.h"
#include "ops/entries/packed_call.h"

namespace torchops {
namespace {

// "'a', 'b' or 'c'"
std::string choices(const std::vector<const char*>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    text += std::string(i == 0 ? "'" : i + 1 < names.size() ? ", '" : " or '") + names[i] + "'";
  }
  return text;
}

int checked_rule(const Op& op, const Argument& given) {
  if (!given) return op.rule;
  std::vector<const char*> names;
  for (int rule = 0; rule < kRuleCount; ++rule) {
    if (rule == rule_named("adam_rollback")) continue;  // only its own op has its checks
    if (given.texts[0] == declaration(rule).name) return rule;
    names.push_back(declaration(rule).name);
  }
  refuse(op.name.c_str(), {"rule"}, choices(names), "'" + given.texts[0] + "'");
}

Codec codec_named(const char* op, ArgumentName argument, std::string_view name,
                  std::initializer_list<Codec> allowed) {
  const auto name_of = [](Codec codec) { return kCodecNames[static_cast<int>(codec)]; };
  for (const Codec codec : allowed) {
    if (name == name_of(codec)) return codec;
  }
  std::vector<const char*> names;
  std::ranges::transform(allowed, std::back_inserter(names), name_of);
  refuse(op, argument, choices(names), "'" + std::string(name) + "'");
}

Codecs codecs_of_step(const char* op, int rule, const Arguments& arguments) {
  Codecs codecs;
  if (!arguments[kRule]) {  // a rule's own op says it by the lists that it is given
    if (arguments[kLowBits]) codecs.weight = Codec::kMaster;
    if (arguments[kRoundingKeys]) codecs.stochastic = Stochastic::kBFloat16;
    return codecs;
  }
  if (arguments[kStochastic].number) codecs.stochastic = Stochastic::kAll16Bit;
  if (const Argument& given = arguments[kWeightCodec]) {
    codecs.weight =
        codec_named(op, {given.name}, given.texts[0],
                    {Codec::kFloats, Codec::kMaster, Codec::kExtra8Bits, Codec::kExtra16Bits});
  }
  if (const Argument& given = arguments[kCodecs]) {
    const Declaration& declared = declaration(rule);
    expect_length(op, given.name, given.texts.size(), declared.state_count(),
                  "one for each of the rule's states");
    for (int i = 0; i < declared.state_count(); ++i) {
      codecs.states[i] = codec_named(op, {given.name, i}, given.texts[i],
                                     {Codec::kFloats, declared.states[i].in_8_bits});
    }
  }
  return codecs;
}

// Gives the lists of a conversion the roles that they have in conversions.h.
void arrange_conversion(const Op& op, Arguments& arguments) {
  const char* name = op.name.c_str();
  const Argument &values = arguments[kValues], &steps = arguments[kSteps];
  for (const Argument* list : {&arguments[kEncoded], &arguments[kAuxiliary]}) {
    expect_length(name, list->name, list->tensors.size(), values.tensors.size(), "like values");
  }
  if (bool(steps) != bool(arguments[kRoundingKeys])) {
    refuse(name, {"steps"}, "a list if and only if there are rounding_keys",
           steps ? "one" : "None");
  }
  const bool of_weights = arguments[kCodecs].texts[0].starts_with("extra");
  arguments[op.action == Action::kEncode ? kGrads : of_weights ? kFirstState : kParams] = values;
  arguments[of_weights ? kParams : kFirstState] = arguments[kEncoded];
  arguments[of_weights ? kLowBits : kScales] = arguments[kAuxiliary];
}

Codecs codecs_of_conversion(const char* op, const Argument& given) {
  const Codec codec = codec_named(op, {given.name}, given.texts[0],
                                  {Codec::kCodes, Codec::kUnsignedCodes, Codec::kFineCodes,
                                   Codec::kExtra8Bits, Codec::kExtra16Bits});
  return is_low_bits(codec) ? Codecs{.weight = codec} : Codecs{.states = {codec}};
}

// Gives the hyperparameters of fused_step_ the places and names that they have in the rule.
void arrange_hyperparameters(const char* op, const Declaration& declared, Arguments& arguments) {
  const std::span inputs(declared.inputs, declared.input_count());
  const size_t scalar_count = std::ranges::count(inputs, Input::kScalar, &Input::kind);
  if (const Argument& scalars = arguments[kScalars]) {
    expect_length(op, scalars.name, scalars.tensors.size(), scalar_count, "the rule's");
    for (size_t i = 0; i < scalar_count; ++i) {
      arguments[kFirstInput + i] = {inputs[i].name, {scalars.tensors[i]}};
    }
  }
  if (const Argument& options = arguments[kOptions]) {
    expect_length(op, options.name, options.numbers.size(), inputs.size() - scalar_count,
                  "the rule's");
    for (size_t i = scalar_count; i < inputs.size(); ++i) {
      arguments[kFirstInput + i] = {.name = inputs[i].name,
                                    .number = options.numbers[i - scalar_count]};
    }
  }
}

// Puts each argument where Call looks for it, and says what Call will find.
Contents arranged(const Op& op, int rule, Arguments& arguments) {
  const bool converts = op.action == Action::kEncode || op.action == Action::kDecode;
  if (converts) arrange_conversion(op, arguments);
  for (const Meaning list : {kGrads, kSteps, kScalars}) {
    if (op.action == Action::kCheck && arguments[list].tensors.empty()) arguments[list] = {};
  }
  Contents contents{.rule = rule,
                    .states = bool(arguments[kFirstState]),
                    .steps = arguments[kSteps] || arguments[kLayout],
                    .copies = bool(arguments[kCopies]),
                    .converts = converts};
  if (rule < 0) return contents;
  const Declaration& declared = declaration(rule);
  contents.states = declared.state_count();
  contents.statistics = declared.factored && !arguments[kLacksStatistics].number;
  if (!arguments[kLayout]) arrange_hyperparameters(op.name.c_str(), declared, arguments);
  return contents;
}

// Only a rule with two passes has norms, and it reports a number for each parameter.
void expect_fit_to_passes(const char* op, Action action, const Declaration& declared,
                          const Arguments& arguments) {
  const bool norms_only = arguments[kNormsOnly].number != 0;
  if (norms_only && !declared.two_passes) refuse(op, {"norms_only"}, "False for this rule", "True");
  if (arguments[kSums] && (norms_only || !declared.two_passes)) {
    refuse(op, {"squared_norms"}, norms_only ? "None with norms_only" : "None for this rule",
           "a tensor");
  }
  if (declared.only_measures && !norms_only && action != Action::kCheck) {
    refuse(op, {"norms_only"}, "True for this rule", "False");
  }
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
    : rule(checked_rule(op, arguments[kRule])),
      call(op.name.c_str(), arguments, source, arranged(op, rule, arguments)) {
  StepInputs inputs{.rule = rule};
  const bool packed = bool(arguments[kLayout]);
  if (rule >= 0) expect_fit_to_passes(call.op(), op.action, declaration(rule), arguments);
  if (packed) {
    add_packed_slots(call, arguments, rule);
  } else if (arguments[kValues]) {
    call.add_from_lists(codecs_of_conversion(call.op(), arguments[kCodecs]));
  } else {
    call.add_from_lists(codecs_of_step(call.op(), rule, arguments));
    if (rule >= 0) take_rule_inputs(op, arguments, call, inputs);
  }
  take_controls(arguments, call, inputs);
  groups = packed ? packed_groups(call, arguments, inputs) : std::vector{inputs};
  if (rule >= 0) {
    for (const StepInputs& group : groups) expect_ordered(call.op(), group);
  }
  if (arguments[kSums]) sums = call.sums(arguments[kSums]);
  if (arguments[kReports]) reports = call.reports(arguments[kReports]);
  call.overlap().run();
  if (op.own_check) op.own_check(call, inputs);
}

}  // namespace torchops
