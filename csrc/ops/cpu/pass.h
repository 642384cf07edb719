// Runs a rule over one chunk.
#pragma once

#include "ops/common/element.h"
#include "ops/common/step_inputs.h"
#include "ops/cpu/chunks.h"
#include "ops/cpu/stage.h"

namespace torchops::cpu {

// What stays the same for all chunks of a call.
class Pass {
 public:
  Pass(const Batch& batch, const StepInputs& inputs)
      : batch_(batch), inputs_(inputs), settings_(inputs.resolve()), kernels_(kernels()) {}

  const CallValues& settings() const { return settings_; }

  // Adds the rule's sums to chunk.sums.
  template <template <class> class Rule>
  void run(Chunk& chunk, double report = 1) const {
    const Slot& slot = batch_.slots[chunk.slot];
    const TensorFacts facts{inputs_.step_of(slot), report};
    if (slot.format.is_double()) {
      run(Rule<double>(settings_, facts), slot, facts.step, chunk);
    } else {
      run(Rule<float>(settings_, facts), slot, facts.step, chunk);
    }
  }

  void advance_steps() const {
    for (const Slot& slot : batch_.slots) {
      if (slot.step) *slot.step += 1;
    }
  }

 private:
  template <class Rule>
  void run(const Rule& rule, const Slot& slot, double step, Chunk& chunk) const {
    const auto run_span = [&](int64_t begin, int64_t count, auto&& address_of) {
      Span span{.count = count, .format = slot.format};
      for (int role = 0; role < kRoleCount; ++role) span.data[role] = address_of(role);
      if (slot.format.stochastic) {
        span.random = RandomStream(slot.rounding_key, step);
        span.random.start += static_cast<uint32_t>(begin);
      }
      std::get<Kernel<Rule>>(kernels_).run(rule, span, chunk.sums);
    };

    const Walk* walk = slot.walk < 0 ? nullptr : &batch_.walks[slot.walk];
    const int64_t body = chunk.count / kBlock * kBlock, in_place = walk ? 0 : body;
    if (in_place > 0) {
      run_span(chunk.begin, in_place, [&](int role) {
        return slot.data[role] + chunk.begin * size_of(slot.format.dtypes[role]);
      });
    }
    // The tail goes apart under a walk too, so that strides change no bit of a sum.
    const int64_t tail = chunk.begin + body, end = chunk.begin + chunk.count;
    for (int64_t begin = chunk.begin + in_place, count; begin < end; begin += count) {
      count = std::min(kTile, (begin < tail ? tail : end) - begin);
      Stage stage(slot, walk, begin, count);
      stage.gather(loaded_roles<Rule>(slot.format));
      run_span(begin, count, [&](int role) { return stage.buffer(role); });
      stage.scatter(stored_roles<Rule>(slot.format));
    }
  }

  const Batch& batch_;
  const StepInputs& inputs_;
  const CallValues settings_;
  const Kernels& kernels_;
};

}  // namespace torchops::cpu
