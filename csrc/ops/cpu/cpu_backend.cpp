#include "ops/cpu/cpu_backend.h"

#include <array>

#include "ops/cpu/pass.h"

namespace torchops::cpu {
namespace {

template <template <class> class Rule>
void take_step(Threads& threads, const Batch& batch, const StepInputs& inputs) {
  const Pass pass(batch, inputs);
  if (pass.settings().skip) return;
  std::vector<Chunk> chunks = cut_into_chunks(batch);
  for_each_chunk(threads, chunks, [&](Chunk& chunk) { pass.run<Rule>(chunk); });
  pass.advance_steps();
}

template <template <class> class Rule>
double total(Threads& threads, const Batch& batch, const StepInputs& inputs) {
  const Pass pass(batch, inputs);
  std::vector<Chunk> chunks = cut_into_chunks(batch);
  for_each_chunk(threads, chunks, [&](Chunk& chunk) { pass.run<Rule>(chunk); });
  double sum = 0;
  for (const Chunk& chunk : chunks) sum += chunk.sums[0];
  return sum;
}

using TensorSums = std::vector<std::array<double, 2>>;

template <class Rule>
void take_two_passes(Threads& threads, const Batch& batch, const StepInputs& inputs, Part part,
                     Array given_sums, Array reports) {
  const Pass pass(batch, inputs);
  const bool skip = pass.settings().skip;
  const auto report = [&](const auto& sums) {
    return skip ? 1 : Rule::report(pass.settings(), sums[0], sums[1]);
  };
  std::vector<Chunk> chunks;
  if (!skip) chunks = cut_into_chunks(batch);
  TensorSums sums(batch.slots.size());

  if (part == Part::kFinish) {
    for (size_t i = 0; i < 2 * sums.size(); ++i) sums[i / 2][i % 2] = given_sums.get(i);
  } else {
    // A tensor of one chunk has its sums at once, and is finished while it is still in the cache.
    const auto finishes_early = [&](const Chunk& chunk) {
      return part == Part::kWhole && chunk.count == batch.slots[chunk.slot].numel;
    };
    for_each_chunk(threads, chunks, [&](Chunk& chunk) {
      pass.run<Rule::template Measure>(chunk);
      if (finishes_early(chunk)) pass.run<Rule::template Update>(chunk, report(chunk.sums));
    });
    for (const Chunk& chunk : chunks) {
      sums[chunk.slot][0] += chunk.sums[0];
      sums[chunk.slot][1] += chunk.sums[1];
    }
    std::erase_if(chunks, finishes_early);
  }

  if (part == Part::kMeasure) {
    for (size_t i = 0; i < 2 * sums.size(); ++i) given_sums.set(i, sums[i / 2][i % 2]);
    return;
  }
  for (size_t slot = 0; slot < sums.size(); ++slot) reports.set(slot, report(sums[slot]));
  for_each_chunk(threads, chunks, [&](Chunk& chunk) {
    pass.run<Rule::template Update>(chunk, report(sums[chunk.slot]));
  });
  if (!skip) pass.advance_steps();
}

}  // namespace

void CpuBackend::step(const Batch& batch, const StepInputs& inputs, Part part, Array sums,
                      Array reports) {
  AllRules::with(inputs.rule, [&]<class Rule>() {
    if constexpr (TwoPasses<Rule>) {
      take_two_passes<Rule>(threads_, batch, inputs, part, sums, reports);
    } else {
      take_step<Rule::template Update>(threads_, batch, inputs);
    }
  });
}

void CpuBackend::grad_norm(const Batch& batch, Scalar grad_scale, Array norm) {
  const double squares = total<GradSquares>(threads_, batch, {.grad_scale = grad_scale});
  norm.set(0, unscaled_norm(squares, grad_scale.read()));
}

bool CpuBackend::passes_probe(const Batch& batch, const StepInputs& inputs) {
  double sum = 0;
  AllRules::with(inputs.rule, [&]<class Rule>() {
    if constexpr (Probes<Rule>) sum = total<Rule::template Measure>(threads_, batch, inputs);
  });
  return sum == 0;
}

}  // namespace torchops::cpu
