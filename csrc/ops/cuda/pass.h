// A rule over a whole workload: first one thread for each tensor, then one block for each chunk.
#pragma once

#include "ops/common/step_inputs.h"
#include "ops/cuda/codes.h"
#include "ops/cuda/memory.h"
#include "ops/cuda/plan.h"

namespace torchops::cuda {

// What all threads on one tensor need. It takes float64 powers, so it is worked out once.
template <template <class> class Rule>
struct Prepared {
  Rule<float> in_float;
  Rule<double> in_double;
  RandomBits random;
  bool skip;
};

// Gives the TensorFacts::report of a tensor.
struct NoReport {
  TORCHOPS_INLINE double operator()(const CallValues&, const Slot&, double /*step*/) const {
    return 1;
  }
};

template <class Rule>
struct Report {
  Array sums, reports;

  TORCHOPS_INLINE double operator()(const CallValues& call, const Slot& slot, double step) const {
    const int64_t tensor = slot.number;
    const Measured measured{
        step, double(slot.numel), {sums.get(2 * tensor), sums.get(2 * tensor + 1)}};
    const double report = call.skip ? 1 : Rule::report(call, measured);
    if (reports.data) reports.set(tensor, report);
    return report;
  }
};

// Note [One thread owns a step count]
// Prepare alone reads the scalars and the step counts, where they lie on the device. The blocks of
// the pass see only what it leaves in Prepared. So the thread that read a count can advance it, and
// no block can meet the new value.
template <template <class> class Rule, class Reporter>
struct Prepare {
  const Job* jobs;
  const StepInputs* groups;
  Reporter report;
  Prepared<Rule>* prepared;

  TORCHOPS_INLINE void operator()(int64_t i) const {
    const Job& job = jobs[i];
    const StepInputs& inputs = groups[job.slot.group];
    const CallValues settings = inputs.resolve();
    const double step = inputs.step_of(job.slot);
    const TensorFacts facts{step, report(settings, job.slot, step),
                            job.slot.format.has_random_state()};
    prepared[i] = {Rule<float>(settings, facts), Rule<double>(settings, facts),
                   random_bits_of(job.slot, facts.step), settings.skip};
    // The pass that moves the weights is the last of its step.
    constexpr bool kIsLast = contains(Rule<float>::kWrites, kWeight) && !Converts<Rule<float>>;
    if (kIsLast && job.slot.step && !settings.skip) {
      *job.slot.step = static_cast<float>(step);
    }
  }
};

// The chunks of one width. A thread owns every kThreads-th vector of its block's chunk.
template <template <class> class RuleOf, Width kWidth>
struct Pass {
  using T = RealOf<kWidth>;
  using Rule = RuleOf<T>;
  static constexpr bool kAddsUp = Rule::kSums > 0;
  static constexpr int kLanes = lanes_of(kWidth);
  static constexpr int kStride = kThreads * kLanes;
  // A rule with one operand needs several vectors under way to keep the memory busy.
  static constexpr int kVectorsAtOnce = Rule::kReads == kRoleSet<kGrad> ? 4 : 1;
  static_assert(kChunk % (kVectorsAtOnce * kStride) == 0 && Rule::kSums <= 2);

  const Job* jobs;
  int job_count;
  const Walk* walks;
  const Prepared<RuleOf>* prepared;
  int first_chunk;
  Sums* chunk_sums;
  const Factors* factors;  // by Slot::number

  __device__ Sums operator()(int block, int thread) const {
    const int chunk = first_chunk + block;
    const int found =
        last_at_or_before(job_count, chunk, [&](int job) { return jobs[job].first_chunk; });
    // Copies, so that the compiler knows that no store changes them.
    const Job job = jobs[found];
    const Rule rule = rule_of(prepared[found]);
    RandomBits random = prepared[found].random;
    if constexpr (!Converts<Rule>) random.spread = RandomBits::kSpread;  // it needs no register
    if (prepared[found].skip) return {};

    const int64_t begin = int64_t{chunk - job.first_chunk} * kChunk;
    const int64_t left = job.slot.numel - begin;
    const int count = left < kChunk ? static_cast<int>(left) : kChunk;
    T sums[2] = {};
    if constexpr (kWidth >= kEncoded) {
      run_by_warps(job.slot, rule, random, begin, count, thread, sums);
    } else {
      run_by_threads(job.slot, rule, random, begin, count, thread, sums);
    }
    return {sums[0], sums[1]};
  }

  __device__ __forceinline__ void run_by_threads(const Slot& slot, const Rule& rule,
                                                 const RandomBits& random, int64_t begin, int count,
                                                 int thread, T* sums) const {
    // Single elements of neighbouring threads should be neighbours too. But sums keep the order
    // that vectors give them, so that a tensor's strides change no bit of a result.
    const Walk* gathered = gathered_walk(slot);
    const bool plain = slot.walk < 0 || gathered;
    const int lanes = plain || kAddsUp ? kLanes : 1;
    int at = thread * lanes;

    constexpr int kReach = (kVectorsAtOnce - 1) * kStride + kLanes;
    TORCHOPS_KEEP_LOOP
    for (; plain && at + kReach <= count; at += kVectorsAtOnce * kStride) {
      Memory<kWidth, kLanes> vectors[kVectorsAtOnce];
      TORCHOPS_UNROLL
      for (int i = 0; i < kVectorsAtOnce; ++i) {
        const int64_t index = begin + at + i * kStride;
        fetch(vectors[i], slot, rule, random, index, Offsets(index), gathered);
      }
      TORCHOPS_UNROLL
      for (int i = 0; i < kVectorsAtOnce; ++i) apply(rule, vectors[i], sums);
    }

    // The end of a tensor, or all of a strided one.
    TORCHOPS_KEEP_LOOP
    for (; at < count; at += kThreads * lanes) {
      TORCHOPS_KEEP_LOOP
      for (int i = at; i < at + lanes && i < count; ++i) {
        run_element(slot, rule, random, begin + i, sums);
      }
    }
  }

  // A warp takes whole blocks of codes, and all its threads stay for the last one's scale.
  __device__ __forceinline__ void run_by_warps(const Slot& slot, const Rule& rule,
                                               const RandomBits& random, int64_t begin, int count,
                                               int thread, T* sums) const {
    const Format format = folded<kWidth, Rule>(slot.format);
    const Walk* gathered = gathered_walk(slot);
    const bool plain = (slot.walk < 0 || gathered) && has_aligned_bytes(slot);
    TORCHOPS_KEEP_LOOP
    for (int at = thread * kLanes; (at & -(kWarpSize * kLanes)) < count; at += kStride) {
      const int64_t index = begin + at;
      const int own = min(count - at, kLanes);
      const bool is_whole = is_fixed(kWidth) || (plain && own == kLanes);
      Shorts<kLanes> coarse[kMaxStates] = {};
      if (is_whole) {
        Memory<kWidth, kLanes> vector;
        fetch(vector, slot, rule, random, index, Offsets(index), gathered);
        apply(rule, vector, sums);
        TORCHOPS_UNROLL
        for (int state = 0; state < kMaxStates; ++state) coarse[state] = vector.coarse(state);
      } else if constexpr (!is_fixed(kWidth)) {
        TORCHOPS_KEEP_LOOP
        for (int i = 0; i < own; ++i) {
          const auto element = run_element(slot, rule, random, index + i, sums);
          TORCHOPS_UNROLL
          for (int state = 0; state < kMaxStates; ++state) {
            set_lane(coarse[state], i, element.coarse(state).lanes[0]);
          }
        }
      }
      TORCHOPS_UNROLL
      for (int state = 0; state < kMaxStates; ++state) {
        const auto role = Role(kState0 + state);
        if (!contains(Rule::kWrites, role) || !format.is_code(role)) continue;
        const auto codec = CoarseCodec::of(format.codec_of(role));
        encode_block(slot, random, state, codec, has_fine_codes<Rule>(role), index, own, is_whole,
                     coarse[state]);
      }
    }
  }

  __device__ __forceinline__ Memory<kWidth, 1> run_element(const Slot& slot, const Rule& rule,
                                                           const RandomBits& random, int64_t index,
                                                           T* sums) const {
    Memory<kWidth, 1> element;
    fetch(element, slot, rule, random, index,
          slot.walk < 0 ? Offsets(index) : Offsets(walks[slot.walk], index), nullptr);
    apply(rule, element, sums);
    return element;
  }

  // Codes and factors count in row-major order, in which channels_last weights are strided.
  TORCHOPS_INLINE const Walk* gathered_walk(const Slot& slot) const {
    if (Converts<Rule> || is_fixed(kWidth) || !(kWidth == kEncoded || ReadsFactors<Rule>))
      return nullptr;
    return slot.walk >= 0 && walks[slot.walk].has_shared_offsets ? walks + slot.walk : nullptr;
  }

  template <int kCount>
  TORCHOPS_INLINE void fetch(Memory<kWidth, kCount>& memory, const Slot& slot, const Rule& rule,
                             const RandomBits& random, int64_t index, const Offsets& offsets,
                             const Walk* gathered) const {
    memory.template fetch<Rule>(slot, random, index, offsets, gathered);
    if constexpr (ReadsFactors<Rule>) memory.fetch_factors(rule, factors[slot.number], index);
  }

  TORCHOPS_INLINE void finish(int block, const Sums& total) const {
    chunk_sums[first_chunk + block] = total;
  }

  TORCHOPS_INLINE static Rule rule_of(const Prepared<RuleOf>& both) {
    if constexpr (kWidth == k64Bit) {
      return both.in_double;
    } else {
      return both.in_float;
    }
  }

  template <int kCount>
  TORCHOPS_INLINE static void apply(const Rule& rule, Memory<kWidth, kCount>& memory, T* sums) {
    Lanes<T, kCount> terms[2];
    run_rule(rule, memory, terms);
    TORCHOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (Rule::kSums > 0) sums[0] += terms[0].lanes[i];
      if constexpr (Rule::kSums > 1) sums[1] += terms[1].lanes[i];
    }
  }
};

}  // namespace torchops::cuda
