// What is compiled once for each instruction set, and how one of them is chosen.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ops/common/conversions.h"
#include "ops/common/encodings.h"
#include "ops/common/grad_squares.h"
#include "ops/common/rules.h"
#include "ops/common/slots.h"

namespace torchops::cpu {

// Loops advance by blocks, and keep one partial sum for each position in a block whatever their
// vector width. The sums are folded into doubles after each tile. So all instruction sets add in
// the same order, and float32 never adds more than kTile / kBlock terms in a row.
inline constexpr int64_t kBlock = 32;
inline constexpr int64_t kTile = 2048;

TORCHOPS_INLINE constexpr int64_t granule(const Format& format) {
  return format.has_codes() ? kCodeBlock : kBlock;
}

template <int64_t kValue>
using Constant = std::integral_constant<int64_t, kValue>;

// Plain arrays, readable and writable up to the next multiple of the granule.
struct Span {
  char* data[kRoleCount];
  const char* to_prefetch[kRoleCount];  // `data`, unless that is a staged copy
  uint8_t* scales[kMaxStates];
  int64_t count;
  Format format;
  RandomBits random;  // starts at the span's first element
  // For a pass that reads factors: the tensor's, and the elements that are no padding.
  const Factors* factors;
  int64_t first, end;
};

// Calls visit(columns), with a constant for the usual lengths of convolutions' kernels.
template <class Visit>
TORCHOPS_INLINE void with_columns(const Factors& factors, const Visit& visit) {
  if (factors.columns == 1) return visit(Constant<1>());
  if (factors.columns == 2) return visit(Constant<2>());
  if (factors.columns == 3) return visit(Constant<3>());
  visit(factors.columns);
}

// Calls visit(rows, columns) in the same way.
template <class Visit>
TORCHOPS_INLINE void with_shape(const Factors& factors, const Visit& visit) {
  const auto is_square = [&](int64_t size) __attribute__((always_inline)) {
    return factors.rows == size && factors.columns == size;
  };
  if (is_square(1)) return visit(Constant<1>(), Constant<1>());
  if (is_square(3)) return visit(Constant<3>(), Constant<3>());
  with_columns(factors,
               [&](auto columns) __attribute__((always_inline)) { visit(factors.rows, columns); });
}

// A pass over one row, whose "weights" are the sums of the columns. See Note [Factored rules].
template <class T>
struct RowSquares {
  using Real = T;
  static constexpr Roles kReads = kRoleSet<kWeight, kGrad>, kWrites = kRoleSet<kWeight>;
  static constexpr int kSums = 1;

  GradFactor<T> unscale;

  template <class V>
  TORCHOPS_INLINE void update(Element<V>& e) const {
    e.grad = unscale(e.grad);
    e.weight = e.weight + e.grad * e.grad;
  }

  template <class V>
  TORCHOPS_INLINE void measure(const Element<V>& e, V* terms) const {
    terms[0] = e.grad * e.grad;
  }
};

// Runs the rule over the span, and adds Rule::kSums values to `sums`.
template <class Rule>
struct Kernel {
  void (*run)(const Rule& rule, const Span& span, double* sums);
};

template <template <class> class Pass>
using KernelsOfPass = std::tuple<Kernel<Pass<float>>, Kernel<Pass<double>>>;

template <class Rule>
auto kernels_of_rule() {
  if constexpr (OnlyMeasures<Rule>) {
    return KernelsOfPass<Rule::template Measure>();
  } else if constexpr (TwoPasses<Rule> || Probes<Rule>) {
    return std::tuple_cat(KernelsOfPass<Rule::template Update>(),
                          KernelsOfPass<Rule::template Measure>());
  } else {
    return KernelsOfPass<Rule::template Update>();
  }
}

template <class... Conversions>
using KernelsOfConversions = std::tuple<Kernel<typename Conversions::template Pass<float>>...>;

template <class... Rules>
auto kernels_of(RuleList<Rules...>) -> decltype(std::tuple_cat(
    KernelsOfPass<GradSquares>(), KernelsOfPass<RowSquares>(),
    KernelsOfConversions<EncodeWeight, DecodeWeight, EncodeState<false>, DecodeState<false>,
                         EncodeState<true>, DecodeState<true>>(),
    kernels_of_rule<Rules>()...));

using Kernels = decltype(kernels_of(AllRules()));

// The kernels of the instruction set in use: the widest that the host has and that
// ATEN_CPU_CAPABILITY allows.
const Kernels& kernels();
std::string instruction_set();

// For tests: all that the host can run, widest first, and a way to switch.
std::vector<std::string> supported_instruction_sets();
void use_instruction_set(const std::string& name);

}  // namespace torchops::cpu
