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
double total(Threads& threads, const Batch& batch, const StepInputs& inputs = {}) {
  const Pass pass(batch, inputs);
  std::vector<Chunk> chunks = cut_into_chunks(batch);
  for_each_chunk(threads, chunks, [&](Chunk& chunk) { pass.run<Rule>(chunk); });
  double sum = 0;
  for (const Chunk& chunk : chunks) sum += chunk.sums[0];
  return sum;
}

using SquaredNorms = std::vector<std::array<double, 2>>;

SquaredNorms add_up(const Batch& batch, const std::vector<Chunk>& chunks) {
  SquaredNorms norms(batch.slots.size());
  for (const Chunk& chunk : chunks) {
    norms[chunk.slot][0] += chunk.sums[0];
    norms[chunk.slot][1] += chunk.sums[1];
  }
  return norms;
}

// LAMB's second pass over `chunks`, and the end of the step.
void finish_lamb(Threads& threads, const Pass& pass, std::span<Chunk> chunks,
                 const SquaredNorms& norms, Array ratios) {
  const auto ratio_of = [&](size_t slot) {
    return pass.settings().skip ? 1 : trust_ratio(pass.settings(), norms[slot][0], norms[slot][1]);
  };
  for (size_t slot = 0; slot < norms.size(); ++slot) ratios.set(slot, ratio_of(slot));
  if (pass.settings().skip) return;
  for_each_chunk(threads, chunks,
                 [&](Chunk& chunk) { pass.run<LambApply>(chunk, ratio_of(chunk.slot)); });
  pass.advance_steps();
}

}  // namespace

void CpuBackend::adam(const Batch& batch, const StepInputs& inputs) {
  take_step<Adam>(threads_, batch, inputs);
}

void CpuBackend::adam_rollback(const Batch& batch, const StepInputs& inputs) {
  take_step<AdamRollback>(threads_, batch, inputs);
}

void CpuBackend::lion(const Batch& batch, const StepInputs& inputs) {
  take_step<Lion>(threads_, batch, inputs);
}

void CpuBackend::lamb(const Batch& batch, const StepInputs& inputs, Array ratios) {
  const Pass pass(batch, inputs);
  std::vector<Chunk> chunks;
  if (!pass.settings().skip) chunks = cut_into_chunks(batch);
  // A tensor of one chunk has its norms at once, and is finished while it is still in the cache.
  const auto is_whole = [&](const Chunk& chunk) {
    return chunk.count == batch.slots[chunk.slot].numel;
  };
  for_each_chunk(threads_, chunks, [&](Chunk& chunk) {
    pass.run<LambMoments>(chunk);
    if (is_whole(chunk)) {
      pass.run<LambApply>(chunk, trust_ratio(pass.settings(), chunk.sums[0], chunk.sums[1]));
    }
  });
  const SquaredNorms norms = add_up(batch, chunks);
  std::erase_if(chunks, is_whole);
  finish_lamb(threads_, pass, chunks, norms, ratios);
}

void CpuBackend::lamb_moments(const Batch& batch, const StepInputs& inputs, Array squared_norms) {
  const Pass pass(batch, inputs);
  std::vector<Chunk> chunks;
  if (!pass.settings().skip) chunks = cut_into_chunks(batch);
  for_each_chunk(threads_, chunks, [&](Chunk& chunk) { pass.run<LambMoments>(chunk); });
  const SquaredNorms norms = add_up(batch, chunks);
  for (size_t i = 0; i < 2 * norms.size(); ++i) squared_norms.set(i, norms[i / 2][i % 2]);
}

void CpuBackend::lamb_apply(const Batch& batch, const StepInputs& inputs, Array squared_norms,
                            Array ratios) {
  SquaredNorms norms(batch.slots.size());
  for (size_t i = 0; i < 2 * norms.size(); ++i) norms[i / 2][i % 2] = squared_norms.get(i);
  std::vector<Chunk> chunks = cut_into_chunks(batch);
  finish_lamb(threads_, Pass(batch, inputs), chunks, norms, ratios);
}

void CpuBackend::grad_norm(const Batch& batch, Scalar grad_scale, Array norm) {
  const double squares = total<GradSquares>(threads_, batch, {.grad_scale = grad_scale});
  norm.set(0, unscaled_norm(squares, grad_scale.read()));
}

bool CpuBackend::all_finite(const Batch& batch) { return total<FiniteProbe>(threads_, batch) == 0; }

}  // namespace torchops::cpu
