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
  kLowBits,     // a master or extra bits for each 16-bit parameter
  kScales,      // of a state that is codes
  kStatistics,  // of a factored rule: two for each matrix, and one for each vector
  kState,       // all of those but the steps in one list, parameter by parameter
  kCopies,      // an empty one is absent
  kRoundingKeys,
  kFirstInput,
  kStepNumber = kFirstInput + kMaxInputs,
  kMaximize,
  kGradScale,
  kFoundInf,
  kGradNorm,
  kMaxGradNorm,
  // Of the ops that serve every rule:
  kRule,
  kScalars,
  kOptions,
  kCodecs,
  kWeightCodec,
  kStochastic,
  kSums,
  kNormsOnly,
  kHostState,        // all else may be on the CPU, wherever the parameters are
  kLacksStatistics,  // as those of a sharded tensor are not its shard's
  kPacks,
  kLayout,
  kSettings,
  kReports,
  // Of the conversions:
  kValues,
  kEncoded,
  kAuxiliary,
  kIgnored,
  kMeaningCount,
};

// One tensor, number or string, or a list of them. Absent if it has no name.
struct Argument {
  const char* name = nullptr;
  std::vector<TensorHandle> tensors;
  bool is_list = false, is_written = false;
  double number = 0;
  std::vector<int64_t> integers;
  std::vector<double> numbers;
  std::vector<std::string> texts;

  explicit operator bool() const { return name != nullptr; }
  ArgumentName item(size_t i) const { return {name, is_list ? static_cast<int64_t>(i) : -1}; }
};

using Arguments = std::array<Argument, kMeaningCount>;

}  // namespace torchops
