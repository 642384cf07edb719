// What a rule says of itself. Its schema, its checks, its fake kernel, its registration, the
// options of its class and its conformance cases all follow from this.
#pragma once

#include <string_view>

#include "ops/common/ranges.h"

namespace torchops {

inline constexpr int kMaxStates = 3;
inline constexpr int kMaxInputs = 10;

// A hyperparameter.
struct Input {
  enum Kind {
    kScalar,  // a one-element tensor, so that a schedule makes no new graph
    kNumber,  // a keyword with a preset
    kFlag,
  };

  const char* name = nullptr;
  Kind kind = kScalar;
  Range range = kSwitch;
  double preset = 0;
  const char* key = nullptr;      // in a parameter group, if that is not `name`
  const char* at_most = nullptr;  // another number
};

constexpr Input scalar(const char* name, Range range, const char* key = nullptr) {
  return {name, Input::kScalar, range, 0, key};
}

constexpr Input number(const char* name, Range range, double preset,
                       const char* at_most = nullptr) {
  return {name, Input::kNumber, range, preset, nullptr, at_most};
}

constexpr Input flag(const char* name, bool preset, const char* key = nullptr) {
  return {name, Input::kFlag, kSwitch, preset ? 1.0 : 0.0, key};
}

struct Declaration {
  const char* name;
  const char* op = nullptr;  // the list op that it gets
  const char* states[kMaxStates] = {};
  bool never_negative[kMaxStates] = {};  // such a state spends no bit on a sign
  bool fine_codes = false;               // for its 8-bit state; its pass says so too
  Input inputs[kMaxInputs] = {};         // the learning rate first, and scalars before the others
  // A rule that needs sums over a whole tensor also gets its step in two halves, for shards.
  const char* measure_op = nullptr;
  const char* finish_op = nullptr;
  bool factored = false;  // see Note [Factored rules]

  constexpr int state_count() const {
    int count = 0;
    while (count < kMaxStates && states[count]) ++count;
    return count;
  }

  constexpr int input_count() const {
    int count = 0;
    while (count < kMaxInputs && inputs[count].name) ++count;
    return count;
  }

  // The input's position, or -1.
  constexpr int find(std::string_view wanted) const {
    for (int i = 0; i < input_count(); ++i) {
      if (wanted == inputs[i].name) return i;
    }
    return -1;
  }
};

}  // namespace torchops
