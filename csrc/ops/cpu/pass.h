// Runs a rule over one chunk.
#pragma once

#include <optional>
#include <tuple>

#include "ops/common/element.h"
#include "ops/common/prefetch.h"
#include "ops/common/step_inputs.h"
#include "ops/cpu/chunks.h"
#include "ops/cpu/staging.h"

namespace torchops::cpu {

// What stays the same for all chunks of a call.
class Pass {
 public:
  Pass(const Workload& workload, GroupInputs groups)
      : factors(workload.statistics), workload_(workload), groups_(groups), kernels_(kernels()) {
    settings_.reserve(groups.size());
    for (const StepInputs& inputs : groups) settings_.push_back(inputs.resolve());
  }

  const CallValues& settings(const Slot& slot) const { return settings_[slot.group]; }

  bool skips() const { return settings_[0].skip; }

  double step_of(const Slot& slot) const { return groups_[0].step_of(slot); }

  // What a factored rule reads, by Slot::number.
  std::span<const Factors> factors;

  // Runs chunks on one thread, and adds the rule's sums to theirs. Setting a rule up takes powers,
  // which cost more than a small tensor does, so it is kept for the next chunk.
  template <template <class> class Rule>
  class Runner {
   public:
    explicit Runner(const Pass& pass) : pass_(pass) {}

    void operator()(Chunk& chunk, double report = 1) {
      const Slot& slot = pass_.workload_.slots[chunk.slot];
      if (chunk.begin == 0 && chunk.slot + 1 < pass_.workload_.slots.size()) {
        for (const char* start : pass_.workload_.slots[chunk.slot + 1].data) prefetch(start, 2);
      }
      const TensorFacts facts{pass_.step_of(slot), report, slot.format.has_random_state()};
      if (const std::tuple now{slot.group, facts.step, report, facts.has_random_state};
          now != made_for_) {
        made_for_ = now;
        in_float_.reset();
        in_double_.reset();
      }
      const auto run = [&](auto& rule) {
        if (!rule) rule.emplace(pass_.settings(slot), facts);
        pass_.run(*rule, slot, facts.step, chunk);
      };
      if constexpr (!Converts<Rule<float>>) {
        if (slot.format.is_double()) return run(in_double_);
      }
      run(in_float_);
    }

   private:
    const Pass& pass_;
    std::tuple<int32_t, double, double, bool> made_for_;
    std::optional<Rule<float>> in_float_;
    std::optional<Rule<double>> in_double_;
  };

  void advance_steps() const {
    for (const Slot& slot : workload_.slots) {
      if (slot.step) *slot.step = next_count(*slot.step);
    }
  }

  template <class Rule>
  void run(const Rule& rule, const Slot& slot, double step, Chunk& chunk) const {
    const Walk* walk = slot.walk < 0 ? nullptr : &workload_.walks[slot.walk];
    const auto run_span = [&](int64_t begin, int64_t count, Staging* staging) {
      Span span{.count = count, .format = slot.format};
      for (int role = 0; role < kRoleCount; ++role) {
        char* in_place = slot.data[role] + begin * size_of(slot.format.dtypes[role]);
        const bool is_staged = staging && contains(staging->roles(), Role(role));
        span.data[role] = is_staged ? staging->buffer(role) : in_place;
        span.to_prefetch[role] = is_staged && walk ? staging->next_to_fetch(Role(role)) : in_place;
      }
      for (int state = 0; state < kMaxStates; ++state) {
        if (slot.scales[state]) span.scales[state] = slot.scales[state] + begin / kCodeBlock;
      }
      if (slot.format.draws()) {
        span.random = random_bits_of(slot, step);
        span.random.start += static_cast<uint32_t>(begin);
      }
      if constexpr (ReadsFactors<Rule>) {
        span.factors = &factors[slot.number];
        span.first = begin;
        span.end = std::min(begin + count, slot.numel);
      }
      std::get<Kernel<Rule>>(kernels_).run(rule, span, chunk.sums);
    };

    const int64_t body = chunk.count & -granule(slot.format), in_place = walk ? 0 : body;
    if (in_place > 0) run_span(chunk.begin, in_place, nullptr);
    // The tail goes apart under a walk too, so that strides change no bit of a sum.
    const int64_t tail = chunk.begin + body, end = chunk.begin + chunk.count;
    for (int64_t begin = chunk.begin + in_place, count; begin < end; begin += count) {
      const Roles staged = begin < tail ? walk->strided : ~Roles{};
      count = std::min(Staging::capacity(slot.format, staged), (begin < tail ? tail : end) - begin);
      Staging staging(slot, walk, staged, begin, count);
      staging.gather(loaded_roles<Rule>(slot.format));
      // Where no sum is taken, the padding may pass for elements, and that loop is faster.
      // A conversion has decoded nothing, so it must fill its whole block.
      const int64_t unit = Converts<Rule> ? granule(slot.format) : kBlock;
      const int64_t padded = Rule::kSums > 0 ? count : (count + unit - 1) / unit * unit;
      run_span(begin, padded, &staging);
      staging.scatter(stored_roles<Rule>(slot.format));
    }
  }

 private:
  const Workload& workload_;
  const GroupInputs groups_;
  std::vector<CallValues> settings_;
  const Kernels& kernels_;
};

}  // namespace torchops::cpu
