// Every rule, by number. The build lists the headers of ops/rules in rule_list.h.
#pragma once

#include <iterator>
#include <string_view>

#include "rule_list.h"

namespace torchops {

template <class... Rules>
struct RuleList {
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
