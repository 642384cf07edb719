#pragma once

#include "ops/common/backend.h"
#include "ops/common/grad_squares.h"
#include "ops/common/rules.h"
#include "ops/cuda/launches.h"

namespace torchops::cuda {

// The ops as launches on a GPU, or on the CPU that stands in for one in the tests.
template <class Device>
class GridBackend final : public Backend {
 public:
  void step(const Batch& batch, const StepInputs& inputs, Part part, Array sums,
            Array reports) override {
    Launches<Device> launches(batch);
    AllRules::with(inputs.rule, [&]<class Rule>() {
      if constexpr (TwoPasses<Rule>) {
        two_passes<Rule>(launches, inputs, part, sums, reports);
      } else {
        launches.pass(launches.template room_for<Rule::template Update>(), inputs);
      }
    });
  }

  void grad_norm(const Batch& batch, Scalar grad_scale, Array norm) override {
    Launches<Device> launches(batch);
    launches.global_norm(add_up<GradSquares>(launches, {.grad_scale = grad_scale}), grad_scale,
                         norm);
  }

  bool passes_probe(const Batch& batch, const StepInputs& inputs) override {
    double sum = 0;
    AllRules::with(inputs.rule, [&]<class Rule>() {
      if constexpr (Probes<Rule>) {
        Launches<Device> launches(batch);
        const Array total = launches.doubles(1);
        launches.global_norm(add_up<Rule::template Measure>(launches, inputs), {1}, total);
        sum = launches.wait_and_read(total);
      }
    });
    return sum == 0;
  }

 private:
  template <class Rule>
  static void two_passes(Launches<Device>& launches, const StepInputs& inputs, Part part,
                         Array sums, Array reports) {
    if (part == Part::kMeasure) {
      return launches.tensor_sums(add_up<Rule::template Measure>(launches, inputs), sums);
    }
    const auto second = launches.template room_for<Rule::template Update>();
    if (part == Part::kWhole) {
      sums = launches.doubles(2 * launches.tensors());
      launches.tensor_sums(add_up<Rule::template Measure>(launches, inputs), sums);
    }
    launches.pass(second, inputs, Report<Rule>{sums, reports});
  }

  // Runs a pass, and returns where it leaves the sums of its chunks.
  template <template <class> class Rule>
  static const Sums* add_up(Launches<Device>& launches, const StepInputs& inputs) {
    const auto room = launches.template room_for<Rule>();
    launches.pass(room, inputs);
    return room.chunk_sums;
  }
};

}  // namespace torchops::cuda
