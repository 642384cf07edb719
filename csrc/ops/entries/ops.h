// The table of optimizer ops.
//
// Note [Schemas are defined from Python]
// Defining a name twice in a static initializer aborts the process, and a vendor's package may
// have defined one of ours. So the schemas are plain data here. torchops_ds/_library.py defines
// them, where a clash can be an ImportError and where tags need no newer ABI.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/common/rules.h"
#include "ops/entries/call.h"

namespace torchops {

enum class Action { kStep, kNorm, kCheck, kEncode, kDecode };

struct Parameter {
  enum Type { kTensor, kTensors, kFloat, kInteger, kBool, kIntegers, kFloats, kText, kTexts };

  std::string name;
  std::string meaning_name;  // what our own ops call it
  Meaning meaning;
  Type type;
  bool optional, is_written;
  bool inverted;  // a switch that is 1 where ours is false
};

struct Op {
  using Aliases = std::map<std::string, std::string>;  // a leading ! inverts
  using Check = void (*)(const Call&, const StepInputs&);

  std::string name, schema;
  int rule;  // -1 if it has none, or takes any
  Action action;
  Check own_check;
  std::vector<Parameter> parameters;

  Op(std::string schema, int rule, Action action, const Aliases& aliases = {},
     Check own_check = nullptr);
};

// Those that the rules declare, then DeepSpeed's, then those of no one rule.
const std::vector<Op>& optimizer_ops();
const Op& op_named(const std::string& name);

// Each op needs a kernel function of its own, and 11 are no rule's.
inline constexpr int kMaxOps = kRuleCount + 11;

// "exp_avgs" for "exp_avg".
const char* state_list_name(int rule, int state);

std::vector<Op> ops_in_deepspeeds_order();

// A call whose arguments have passed every check that needs no pass over their values.
struct CheckedCall {
  const int rule;
  Call call;
  std::vector<StepInputs> groups;
  Array sums, reports;

  // May rearrange `arguments`, which must outlive it.
  CheckedCall(const Op& op, Arguments& arguments, TensorSource& source);
};

}  // namespace torchops
