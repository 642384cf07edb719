// Every rule, by number. The build lists the headers of ops/rules in rule_list.h.
#pragma once

#include <algorithm>
#include <iterator>
#include <string_view>

#include "rule_list.h"

namespace torchops {

template <class Pass>
constexpr bool check_pass(const Declaration& declared) {
  static_assert((Pass::kWrites & kStateRoles & ~Pass::kReads) == 0, "it must read what it writes");
  for (int state = 0; state < declared.state_count(); ++state) {
    if (codec_in(kCodecsOf<Pass>, state) != declared.states[state].in_8_bits) return false;
  }
  return true;
}

template <class Rule>
constexpr bool check_rule() {
  constexpr const Declaration& kDeclared = Rule::kDeclaration;
  constexpr auto kIsScalar = [](const Input& input) { return input.kind == Input::kScalar; };
  static_assert(kDeclared.find("lr") == 0, "the learning rate must come first");
  static_assert(
      std::is_partitioned(kDeclared.inputs, kDeclared.inputs + kDeclared.input_count(), kIsScalar),
      "scalars must come before the other inputs");
  if constexpr (!OnlyMeasures<Rule>) {
    static_assert(check_pass<typename Rule::template Update<float>>(kDeclared), "set kCodecs");
  }
  if constexpr (TwoPasses<Rule>) {
    static_assert(check_pass<typename Rule::template Measure<float>>(kDeclared), "set kCodecs");
  }
  return true;
}

template <class... Rules>
struct RuleList {
  static_assert((check_rule<Rules>() && ...));
  static constexpr const Declaration* kDeclarations[] = {&Rules::kDeclaration...};

  // Calls visit.template operator()<Rule>().
  template <class Visit>
  static void with(int number, Visit&& visit) {
    int next = 0;
    ((next++ == number ? visit.template operator()<Rules>() : void()), ...);
  }
};

using AllRules = RuleList<TORCHOPS_RULES>;

inline constexpr int kRuleCount = std::size(AllRules::kDeclarations);

constexpr const Declaration& declaration(int rule) { return *AllRules::kDeclarations[rule]; }

// -1 if there is none.
constexpr int rule_named(std::string_view name) {
  for (int rule = 0; rule < kRuleCount; ++rule) {
    if (name == declaration(rule).name) return rule;
  }
  return -1;
}

}  // namespace torchops
