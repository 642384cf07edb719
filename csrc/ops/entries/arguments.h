// The arguments of any optimizer op, by what they mean and not by where its schema has them.
#pragma once

#include <array>
#include <vector>

#include "ops/common/operand.h"

namespace torchops {

enum Meaning : int {
  kParams,
  kGrads,
  kFirstState,
  kSteps = kFirstState + kMaxStates,
  kMasters,  // one for each 16-bit parameter
  kCopies,   // an empty one is absent
  kRoundingKeys,
  kStatistics,  // of a factored rule: two for each matrix, and one for each vector
  kScales,      // one for each state that is codes, state by state
  kStochastic,  // present in the ops that take encodings.h's; in the others, keys alone say it
  kFirstInput,
  kStepNumber = kFirstInput + kMaxInputs,
  kMaximize,
  kGradScale,
  kFoundInf,
  kGradNorm,
  kMaxGradNorm,
  kSums,
  // Of the private ops that serve every rule:
  kOpNumber,
  kRuleNumber,
  kStates,
  kScalars,
  kNumbers,
  kHostState,  // all else may be on the CPU, wherever the parameters are
  kPacks,
  kLayout,
  kSettings,
  kReports,
  kIgnored,
  kMeaningCount,
};

// A tensor, a list of them, a number or a list of numbers. Absent if it has no name.
struct Argument {
  const char* name = nullptr;
  std::vector<TensorHandle> tensors;
  bool is_list = false;
  double number = 0;
  std::vector<int64_t> integers;
  std::vector<double> numbers;

  explicit operator bool() const { return name != nullptr; }
  ArgumentName item(size_t i) const { return {name, is_list ? static_cast<int64_t>(i) : -1}; }
};

using Arguments = std::array<Argument, kMeaningCount>;

}  // namespace torchops
