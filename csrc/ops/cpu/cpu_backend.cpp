#include "ops/cpu/cpu_backend.h"

#include <array>

#include "ops/cpu/pass.h"
#include "ops/cpu/statistics.h"

namespace torchops::cpu {
namespace {

template <template <class> class Rule>
void take_step(Threads& threads, const Workload& workload, GroupInputs groups) {
  const Pass pass(workload, groups);
  if (pass.skips()) return;
  std::vector<Chunk> chunks = cut_into_chunks(workload);
  for_each_chunk(threads, chunks, Pass::Runner<Rule>(pass));
  if constexpr (!Converts<Rule<float>>) pass.advance_steps();
}

template <template <class> class Rule>
double total(Threads& threads, const Workload& workload, const StepInputs& inputs) {
  const Pass pass(workload, {&inputs, 1});
  std::vector<Chunk> chunks = cut_into_chunks(workload);
  for_each_chunk(threads, chunks, Pass::Runner<Rule>(pass));
  double sum = 0;
  for (const Chunk& chunk : chunks) sum += chunk.sums[0];
  return sum;
}

using TensorSums = std::vector<std::array<double, 2>>;

TensorSums sums_of_tensors(const Workload& workload, std::span<const Chunk> chunks) {
  TensorSums sums(workload.slots.size());
  for (const Chunk& chunk : chunks) {
    sums[chunk.slot][0] += chunk.sums[0];
    sums[chunk.slot][1] += chunk.sums[1];
  }
  return sums;
}

template <class Rule>
void measure_only(Threads& threads, const Workload& workload, const Pass& pass, Array given_sums) {
  std::vector<Chunk> chunks;
  if (!pass.skips()) chunks = cut_into_chunks(workload);
  for_each_chunk(threads, chunks, Pass::Runner<Rule::template Measure>(pass));
  const TensorSums sums = sums_of_tensors(workload, chunks);
  for (size_t i = 0; i < 2 * sums.size(); ++i) given_sums.set(i, sums[i / 2][i % 2]);
}

template <class Rule>
void take_two_passes(Threads& threads, const Workload& workload, const Pass& pass, Passes passes,
                     Array given_sums, Array reports) {
  const bool skip = pass.skips();
  const auto report = [&](size_t number, const auto& sums) {
    const Slot& slot = workload.slots[number];
    const Measured measured{pass.step_of(slot), double(slot.numel), {sums[0], sums[1]}};
    return skip ? 1 : Rule::report(pass.settings(slot), measured);
  };
  std::vector<Chunk> chunks;
  if (!skip) chunks = cut_into_chunks(workload);
  TensorSums sums(workload.slots.size());
  Pass::Runner<Rule::template Measure> measure(pass);
  Pass::Runner<Rule::template Update> update(pass);

  if (passes == Passes::kFinish) {
    for (size_t i = 0; i < 2 * sums.size(); ++i) sums[i / 2][i % 2] = given_sums.get(i);
  } else {
    // A tensor of one chunk has its sums at once, and is finished while it is still in the cache.
    const auto finishes_early = [&](const Chunk& chunk) {
      return chunk.count == workload.slots[chunk.slot].numel;
    };
    for_each_chunk(threads, chunks, [&, measure, update](Chunk& chunk) mutable {
      measure(chunk);
      if (finishes_early(chunk)) {
        update(chunk, report(chunk.slot, chunk.sums));
      }
    });
    sums = sums_of_tensors(workload, chunks);
    std::erase_if(chunks, finishes_early);
  }

  for (size_t slot = 0; reports.data && slot < sums.size(); ++slot) {
    reports.set(workload.slots[slot].number, report(slot, sums[slot]));
  }
  for_each_chunk(threads, chunks, [&, update](Chunk& chunk) mutable {
    update(chunk, report(chunk.slot, sums[chunk.slot]));
  });
  if (!skip) pass.advance_steps();
}

}  // namespace

void CpuBackend::step(const Workload& workload, GroupInputs groups, Passes passes, Array sums,
                      Array reports) {
  AllRules::with(groups[0].rule, [&]<class Rule>() {
    if constexpr (TwoPasses<Rule>) {
      Pass pass(workload, groups);
      if (passes == Passes::kMeasure) return measure_only<Rule>(threads_, workload, pass, sums);
      if constexpr (Rule::kDeclaration.factored) {
        if (passes == Passes::kWhole && !pass.skips()) {
          FactorMaker<Rule::template Statistics> maker(workload, pass);
          pass.factors = maker.run(threads_);
          return take_two_passes<Rule>(threads_, workload, pass, passes, sums, reports);
        }
      }
      if constexpr (!OnlyMeasures<Rule>)
        take_two_passes<Rule>(threads_, workload, pass, passes, sums, reports);
    } else {
      take_step<Rule::template Update>(threads_, workload, groups);
    }
  });
}

void CpuBackend::convert(const Workload& workload) {
  const StepInputs inputs;
  with_conversion(workload.slots[0].format, [&]<class Conversion>() {
    take_step<Conversion::template Pass>(threads_, workload, {&inputs, 1});
  });
}

void CpuBackend::grad_norm(const Workload& workload, Scalar grad_scale, Array norm) {
  const double squares = total<GradSquares>(threads_, workload, {.grad_scale = grad_scale});
  norm.set(0, unscaled_norm(squares, grad_scale.read()));
}

bool CpuBackend::passes_probe(const Workload& workload, const StepInputs& inputs) {
  double sum = 0;
  AllRules::with(inputs.rule, [&]<class Rule>() {
    if constexpr (Probes<Rule>) sum = total<Rule::template Measure>(threads_, workload, inputs);
  });
  return sum == 0;
}

}  // namespace torchops::cpu
