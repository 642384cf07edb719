// What a rule says of itself. Its schema, its checks, its fake kernel, its registration, the
// options of its class and its conformance cases all follow from this.
#pragma once

#include <string_view>

#include "ops/common/codec.h"
#include "ops/common/ranges.h"

namespace torchops {

inline constexpr int kMaxStates = 4;
inline constexpr int kMaxInputs = 12;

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

// What a rule remembers for each element. Any state may be floats.
struct State {
  const char* name = nullptr;
  Codec in_8_bits =
      Codec::kCodes;  // kFloats if it sums over so many steps that codes would drown it
};

struct Declaration {
  const char* name;
  const char* op = nullptr;  // its own op, if it has one beside fused_step_
  State states[kMaxStates] = {};
  Input inputs[kMaxInputs] = {};  // the learning rate first, and scalars before the others
  bool two_passes = false;        // the first takes sums over each whole tensor
  bool only_measures = false;     // it has the first of two passes alone
  bool factored = false;          // see Note [Factored rules]

  constexpr int state_count() const {
    int count = 0;
    while (count < kMaxStates && states[count].name) ++count;
    return count;
  }

  constexpr StateCodecs codecs() const {
    const auto of = [&](int i) { return states[i].name ? states[i].in_8_bits : Codec::kFloats; };
    return state_codecs(of(0), of(1), of(2), of(3));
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
