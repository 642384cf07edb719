// What every rule shares. A rule is one header in ops/rules, whose struct has the file's name:
//
//   struct Rule {
//     static constexpr Declaration kDeclaration;
//     template <class T> struct Update;      // the pass that moves the weight, if any
//     template <class T> struct Measure;     // if it has two passes: the pass before Update
//     template <class T> struct Statistics;  // if it is factored: see Note [Factored rules]
//     static double report(const Hyperparameters<Rule>&, const Measured&);  // between the passes
//   };
//
// A pass is the arithmetic of one walk over a tensor. T is float, or double for float64 tensors.
//
//   struct Pass {
//     using Real = T;
//     static constexpr Roles kReads, kWrites;
//     static constexpr int kSums;              // how many per-tensor sums it feeds
//     static constexpr StateCodecs kCodecs;    // kDeclaration.codecs(), unless they are Adam's
//     static constexpr bool kManyRegisters;    // optional: a GPU runs fewer blocks at once
//     static constexpr bool kFactored;         // optional: it reads Element::factor
//     Pass(const Hyperparameters<Rule>&, const TensorFacts&);
//     template <class V> void update(Element<V>&) const;                 // if it writes
//     template <class V> void measure(const Element<V>&, V* terms) const;  // if kSums > 0
//   };
//
// V is a Real or a SIMD vector of them: it has + - * /, comparisons, sqrt and select.
#pragma once

#include <cmath>

#include "ops/common/declaration.h"

namespace torchops {

// kWeight is what the rule moves: the parameter, or its master. States are in the order of their
// declaration. kCopy receives the new weight in another dtype: the 16-bit parameter beside a
// master, DeepSpeed's p_copy, or ZenFlow's stale copy. A weight with extra bits has them there.
enum Role : int { kWeight, kGrad, kState0, kState1, kState2, kState3, kCopy, kRoleCount };

inline constexpr Role kExtra = kCopy;

static_assert(kCopy - kState0 == kMaxStates);

using Roles = unsigned;

template <Role... kRoles>
inline constexpr Roles kRoleSet = (0u | ... | (1u << kRoles));

inline constexpr Roles kStateRoles = kRoleSet<kState0, kState1, kState2, kState3>;

TORCHOPS_INLINE constexpr bool contains(Roles roles, Role role) { return (roles >> role) & 1u; }

TORCHOPS_INLINE constexpr bool is_state(Role role) { return kState0 <= role && role < kCopy; }

template <class V>
struct Element {
  V weight, grad, state[kMaxStates];
  V factor;  // that of its row times that of its column
};

// The values that hold for a whole call.
struct CallValues {
  double inputs[kMaxInputs];
  double grad_factor;  // unscaling, clipping and maximize in one
  double grad_shrink;  // a power of two near 1 / grad_scale: see Note [Large loss scales]
  bool skip;
};

// The same, with inputs by name: settings["lr"]. A name that is not declared does not compile.
template <class Rule>
struct Hyperparameters {
  struct Name {
    int position;
    consteval Name(const char* name) : position(Rule::kDeclaration.find(name)) {
      [[maybe_unused]] const Input declared = Rule::kDeclaration.inputs[position];
    }
  };

  const CallValues& call;

  TORCHOPS_INLINE Hyperparameters(const CallValues& call) : call(call) {}
  TORCHOPS_INLINE double operator[](Name name) const { return call.inputs[name.position]; }
};

// The values that hold for one tensor.
struct TensorFacts {
  double step = 1;    // the step being taken, counted from 1
  double report = 1;  // Rule::report, in the Update after a Measure
  bool has_random_state = false;

  // What a rule adds to the root of a variance. One that fades comes to rest just above 0 when it
  // is rounded to nearest, but reaches 0 when it is rounded at random. So there an eps of 0 gives
  // way to the root of the smallest normal float.
  TORCHOPS_INLINE double safe_eps(double eps) const {
    return has_random_state && eps < 0x1p-63 ? 0x1p-63 : eps;
  }
};

// What a Measure has found in one tensor.
struct Measured {
  double step, numel, sums[2];
};

template <class Pass>
concept ReadsFactors = Pass::kFactored;

template <class Rule>
concept TwoPasses = Rule::kDeclaration.two_passes;

template <class Rule>
concept OnlyMeasures = Rule::kDeclaration.only_measures;

// Those that a pass's states have in 8 bits. rules.h holds them to the declaration.
template <class Pass>
inline constexpr StateCodecs kCodecsOf = state_codecs(Codec::kCodes);

template <class Pass>
  requires requires { Pass::kCodecs; }
inline constexpr StateCodecs kCodecsOf<Pass> = Pass::kCodecs;

template <class Pass>
TORCHOPS_INLINE constexpr bool has_fine_codes(Role role) {
  return is_state(role) && codec_in(kCodecsOf<Pass>, role - kState0) == Codec::kFineCodes;
}

template <class Pass>
concept HasFineCodes = has_fine_codes<Pass>(kState0) || has_fine_codes<Pass>(kState1) ||
                       has_fine_codes<Pass>(kState2) || has_fine_codes<Pass>(kState3);

// It is one of conversions.h, and no part of a step.
template <class Pass>
concept Converts = Pass::kConverts;

// Its Measure sums to 0, or its op refuses the call.
template <class Rule>
concept Probes = !TwoPasses<Rule> && requires { typename Rule::template Measure<float>; };

// Note [Large loss scales]
// GradScaler raises its scale until a gradient overflows, which bfloat16 and float32 do near 2^127.
// Squares would overflow long before, and one factor that unscales and clips would be subnormal.
// So a power of two comes first. That is exact, and changes no bit where nothing overflows.
template <class T>
struct GradFactor {
  T power_of_two, rest;
  bool shrinks;

  TORCHOPS_INLINE explicit GradFactor(const CallValues& s)
      : power_of_two(s.grad_shrink),
        rest(s.grad_factor / s.grad_shrink),
        shrinks(s.grad_shrink != 1) {}

  template <class V>
  TORCHOPS_INLINE V operator()(V grad) const {
    if (shrinks) grad = grad * V(power_of_two);
    return grad * V(rest);
  }
};

template <class V>
TORCHOPS_INLINE V select(bool condition, V if_true, V if_false) {
  return condition ? if_true : if_false;
}

TORCHOPS_INLINE float sqrt(float x) { return ::sqrtf(x); }
TORCHOPS_INLINE double sqrt(double x) { return ::sqrt(x); }

}  // namespace torchops
