#include "ops/entries/ops.h"

#include <algorithm>
#include <stdexcept>

namespace torchops {
namespace {

const std::string kControls =
    "Tensor? grad_scale=None, Tensor? found_inf=None, Tensor? grad_norm=None, "
    "float max_grad_norm=0.";

// What follows the tensors of fused_step_. docs/reference/ops.md says what each argument means. The
// rules' own ops cannot gain these: that would break the kernels which vendors have compiled.
const std::string kAnyStep =
    "Tensor[] hyperparameters, *, float[]? options=None, str[]? codecs=None, "
    "str? weight_codec=None, bool stochastic_rounding=False, Tensor? rounding_keys=None, "
    "bool maximize=False, " +
    kControls;

const std::pair<std::string, Action> kOpsOfNoOneRule[] = {
    {"fused_step_(str rule, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] state, "
     "Tensor(c!)[] steps, " +
         kAnyStep + ", bool norms_only=False, Tensor? squared_norms=None) -> Tensor",
     Action::kStep},
    {"grad_norm(Tensor[] grads, *, Tensor? grad_scale=None) -> Tensor", Action::kNorm},
    {"encode_state_(str codec, Tensor[] values, Tensor(a!)[] encoded, Tensor(b!)[] auxiliary, *, "
     "Tensor? rounding_keys=None, Tensor[]? steps=None) -> ()",
     Action::kEncode},
    {"decode_state_(str codec, Tensor(a!)[] values, Tensor[] encoded, Tensor[] auxiliary) -> ()",
     Action::kDecode},
    // Refuses what fused_step_ would, and changes nothing. `grads`, `steps` and `hyperparameters`
    // may be empty. It claims to write `gate`, so that a compiler keeps it, and runs it before what
    // reads that.
    {"_check_step_(Tensor(z!) gate, str rule, Tensor[] params, Tensor[] grads, Tensor[] state, "
     "Tensor[] steps, " +
         kAnyStep + ", bool host_state=False, bool lacks_statistics=False) -> ()",
     Action::kCheck},
    // See Note [The packed step]. Without gradients, it only checks the other arguments.
    {"_packed_step_(str rule, Tensor(a!)[] params, Tensor[]? grads, Tensor(b!)[] packs, "
     "Tensor layout, Tensor settings, Tensor[] hyperparameters, Tensor(c!)? reports=None, *, " +
         kControls + ") -> ()",
     Action::kStep},
};

Meaning meaning_of(const std::string& name, int rule) {
  static const std::map<std::string, int> shared = {{"params", kParams},
                                                    {"grads", kGrads},
                                                    {"state", kState},
                                                    {"options", kOptions},
                                                    {"steps", kSteps},
                                                    {"master_params", kLowBits},
                                                    {"copies", kCopies},
                                                    {"step", kStepNumber},
                                                    {"rounding_keys", kRoundingKeys},
                                                    {"maximize", kMaximize},
                                                    {"grad_scale", kGradScale},
                                                    {"found_inf", kFoundInf},
                                                    {"max_grad_norm", kMaxGradNorm},
                                                    {"grad_norm", kGradNorm},
                                                    {"squared_norms", kSums},
                                                    {"norms_only", kNormsOnly},
                                                    {"rule", kRule},
                                                    {"hyperparameters", kScalars},
                                                    {"host_state", kHostState},
                                                    {"gate", kIgnored},
                                                    {"packs", kPacks},
                                                    {"layout", kLayout},
                                                    {"settings", kSettings},
                                                    {"reports", kReports},
                                                    {"codecs", kCodecs},
                                                    {"codec", kCodecs},
                                                    {"weight_codec", kWeightCodec},
                                                    {"stochastic_rounding", kStochastic},
                                                    {"lacks_statistics", kLacksStatistics},
                                                    {"values", kValues},
                                                    {"encoded", kEncoded},
                                                    {"auxiliary", kAuxiliary},
                                                    {"chunk_size", kIgnored},
                                                    {"statistics", kStatistics}};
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
  if (text.starts_with("str")) return list ? Parameter::kTexts : Parameter::kText;
  if (list) return text.starts_with("float") ? Parameter::kFloats : Parameter::kIntegers;
  return text == "float"  ? Parameter::kFloat
         : text == "bool" ? Parameter::kBool
                          : Parameter::kInteger;
}

std::string declared_schema(int rule) {
  const Declaration& declared = declaration(rule);
  std::string positional = "Tensor(a!)[] params, Tensor[] grads, ", keywords;
  for (int state = 0; state < declared.state_count(); ++state) {
    positional +=
        std::string("Tensor(") + "bcfh"[state] + "!)[] " + state_list_name(rule, state) + ", ";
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
  return declared.op + ("(" + positional) + "*, " + keywords + "bool maximize=False, " + kControls +
         ", Tensor(e!)[]? master_params=None, int[]? rounding_keys=None) -> " +
         (declared.two_passes ? "Tensor" : "()");
}

std::vector<Op> all_ops() {
  std::vector<Op> ops;
  for (int rule = 0; rule < kRuleCount; ++rule) {
    if (declaration(rule).op) ops.emplace_back(declared_schema(rule), rule, Action::kStep);
  }
  std::ranges::move(ops_in_deepspeeds_order(), std::back_inserter(ops));
  for (const auto& [schema, action] : kOpsOfNoOneRule) ops.emplace_back(schema, -1, action);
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
    const Meaning meaning = meaning_of(ours, rule);
    const bool would_be_written = meaning == kParams || meaning == kState || meaning == kSteps;
    const bool is_written =
        action == Action::kCheck ? would_be_written : type.find('!') != type.npos;
    parameters.push_back(
        {given, ours, meaning, type_of(type), type.ends_with('?'), is_written, inverted});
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
        (*all)[r][s] = declaration(r).states[s].name + std::string("s");
      }
    }
    return all;
  }();
  return names[rule][state].c_str();
}

}  // namespace torchops
