#include "ops/entries/ops.h"

#include <algorithm>
#include <stdexcept>

namespace torchops {
namespace {

// Does what the list op with the number `op` does, and also takes 8-bit state, extra bits, and
// float16 that is rounded at random. Those ops cannot gain arguments: that would break the kernels
// which vendors have compiled for them. `states` and `scales` have the tensors of the rule's first
// state, then those of its second, and so on. `numbers` are the inputs that follow its scalars.
constexpr const char* kListStepSchema =
    "_list_step_(int op, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] states, "
    "Tensor(c!)[] steps, Tensor[] scalars, float[] numbers, Tensor? squared_norms=None, *, "
    "bool maximize=False, Tensor? grad_scale=None, Tensor? found_inf=None, "
    "Tensor? grad_norm=None, float max_grad_norm=0., Tensor(d!)[]? master_params=None, "
    "int[]? rounding_keys=None, Tensor(e!)[]? scales=None, bool stochastic_rounding=False, "
    "Tensor(f!)[]? statistics=None) -> Tensor";

// Refuses what _list_step_ would, and changes nothing. It claims to write `gate`, so that a
// compiler keeps it, and runs it before whatever reads that. With `host_state`, all but the
// parameters may be on the CPU.
constexpr const char* kCheckSchema =
    "_check_step_(Tensor(z!) gate, int rule, Tensor[] params, Tensor[]? grads=None, "
    "Tensor[]? states=None, Tensor[]? steps=None, Tensor[]? scalars=None, *, "
    "Tensor? grad_scale=None, Tensor? found_inf=None, Tensor? grad_norm=None, "
    "float max_grad_norm=0., Tensor[]? master_params=None, int[]? rounding_keys=None, "
    "Tensor[]? scales=None, bool stochastic_rounding=False, bool host_state=False, "
    "Tensor[]? statistics=None) -> ()";

// See Note [The packed step].
constexpr const char* kPackedStepSchema =
    "_packed_step_(int rule, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] packs, "
    "Tensor layout, Tensor settings, Tensor[] scalars, Tensor(c!)? reports=None, *, "
    "Tensor? grad_scale=None, Tensor? found_inf=None, Tensor? grad_norm=None, "
    "float max_grad_norm=0.) -> ()";
// Refuses what _packed_step_ would, but for its gradients.
constexpr const char* kPackedCheckSchema =
    "_check_packed_step(int rule, Tensor[] params, Tensor[] packs, Tensor layout, "
    "Tensor settings, Tensor[] scalars) -> ()";
constexpr const char* kPackedNormSchema =
    "_packed_grad_norm(Tensor[] grads, Tensor layout, *, Tensor? grad_scale=None) -> Tensor";

Meaning meaning_of(const std::string& name, int rule) {
  static const std::map<std::string, int> shared = {
      {"params", kParams},         {"grads", kGrads},
      {"states", kStates},         {"numbers", kNumbers},
      {"op", kOpNumber},           {"steps", kSteps},
      {"master_params", kMasters}, {"copies", kCopies},
      {"step", kStepNumber},       {"rounding_keys", kRoundingKeys},
      {"maximize", kMaximize},     {"grad_scale", kGradScale},
      {"found_inf", kFoundInf},    {"max_grad_norm", kMaxGradNorm},
      {"grad_norm", kGradNorm},    {"squared_norms", kSums},
      {"rule", kRuleNumber},       {"scalars", kScalars},
      {"host_state", kHostState},  {"gate", kIgnored},
      {"packs", kPacks},           {"layout", kLayout},
      {"settings", kSettings},     {"reports", kReports},
      {"scales", kScales},         {"stochastic_rounding", kStochastic},
      {"chunk_size", kIgnored},    {"statistics", kStatistics}};
  if (rule >= 0) {
    if (const int input = declaration(rule).find(name); input >= 0) {
      return Meaning(kFirstInput + input);
    }
    for (int state = 0; state < declaration(rule).state_count(); ++state) {
      if (name == state_list_name(rule, state)) return Meaning(kFirstState + state);
    }
  }
  return Meaning(shared.at(name));
}

Parameter::Type type_of(const std::string& text) {
  const bool list = text.find("[]") != std::string::npos;
  if (text.starts_with("Tensor")) return list ? Parameter::kTensors : Parameter::kTensor;
  if (list) return text.starts_with("float") ? Parameter::kFloats : Parameter::kIntegers;
  return text == "float"  ? Parameter::kFloat
         : text == "bool" ? Parameter::kBool
                          : Parameter::kInteger;
}

std::string declared_schema(const std::string& name, int rule, Action action) {
  const Declaration& declared = declaration(rule);
  std::string positional = "Tensor(a!)[] params, Tensor[] grads, ", keywords;
  for (int state = 0; state < declared.state_count(); ++state) {
    positional +=
        std::string("Tensor(") + "bcf"[state] + "!)[] " + state_list_name(rule, state) + ", ";
  }
  if (declared.factored) positional += "Tensor(g!)[] statistics, ";
  positional += "Tensor(d!)[] steps, ";
  for (const Input& input : std::span(declared.inputs, declared.input_count())) {
    const std::string input_name = input.name, preset = number_text(input.preset);
    if (input.kind == Input::kScalar) {
      positional += "Tensor " + input_name + ", ";
    } else if (input.kind == Input::kFlag) {
      keywords += "bool " + input_name + (input.preset ? "=True, " : "=False, ");
    } else {
      const bool looks_whole = preset.find_first_of(".e") == std::string::npos;
      keywords += "float " + input_name + "=" + preset + (looks_whole ? "., " : ", ");
    }
  }
  if (action == Action::kFinish) positional += "Tensor squared_norms, ";
  return name + ("(" + positional) + "*, " + keywords +
         "bool maximize=False, Tensor? grad_scale=None, Tensor? found_inf=None, "
         "Tensor? grad_norm=None, float max_grad_norm=0., Tensor(e!)[]? master_params=None, "
         "int[]? rounding_keys=None) -> " +
         (declared.measure_op ? "Tensor" : "()");
}

std::vector<Op> all_ops() {
  std::vector<Op> ops;
  for (int rule = 0; rule < kRuleCount; ++rule) {
    const Declaration& declared = declaration(rule);
    for (const auto& [name, action] : {std::pair{declared.op, Action::kStep},
                                       {declared.measure_op, Action::kMeasure},
                                       {declared.finish_op, Action::kFinish}}) {
      if (name) ops.emplace_back(declared_schema(name, rule, action), rule, action);
    }
  }
  std::ranges::move(ops_in_deepspeeds_order(), std::back_inserter(ops));
  ops.emplace_back("grad_norm(Tensor[] grads, *, Tensor? grad_scale=None) -> Tensor", -1,
                   Action::kNorm);
  ops.emplace_back(kListStepSchema, -1, Action::kListStep);
  ops.emplace_back(kCheckSchema, -1, Action::kCheck);
  ops.emplace_back(kPackedStepSchema, -1, Action::kPackedStep);
  ops.emplace_back(kPackedCheckSchema, -1, Action::kCheck);
  ops.emplace_back(kPackedNormSchema, -1, Action::kNorm);
  return ops;
}

}  // namespace

Op::Op(std::string text, int rule, Action action, const Aliases& aliases, Check own_check)
    : name(text.substr(0, text.find('('))),
      schema(std::move(text)),
      rule(rule),
      action(action),
      own_check(own_check) {
  const size_t end = schema.rfind(") ->");
  for (size_t at = name.size() + 1, stop; at < end; at = stop + 2) {
    stop = std::min(schema.find(", ", at), end);
    const std::string item = schema.substr(at, stop - at);
    if (item == "*") continue;
    const size_t space = item.find(' ');
    const std::string type = item.substr(0, space);
    const std::string given = item.substr(space + 1, item.find('=') - space - 1);
    const std::string alias = aliases.contains(given) ? aliases.at(given) : given;
    const bool inverted = alias.starts_with('!');
    const std::string ours = alias.substr(inverted);
    parameters.push_back(
        {given, ours, meaning_of(ours, rule), type_of(type), type.ends_with('?'), inverted});
  }
}

const std::vector<Op>& optimizer_ops() {
  static const auto& ops = *new std::vector<Op>(all_ops());  // other threads may outlast main
  return ops;
}

const Op& op_named(const std::string& name) {
  const auto found = std::ranges::find(optimizer_ops(), name, &Op::name);
  if (found == optimizer_ops().end()) throw std::invalid_argument("there is no op named " + name);
  return *found;
}

const char* state_list_name(int rule, int state) {
  static const auto& names = *[] {
    auto* all = new std::array<std::array<std::string, kMaxStates>, kRuleCount>;
    for (int r = 0; r < kRuleCount; ++r) {
      for (int s = 0; s < declaration(r).state_count(); ++s) {
        (*all)[r][s] = declaration(r).states[s] + std::string("s");
      }
    }
    return all;
  }();
  return names[rule][state].c_str();
}

}  // namespace torchops
