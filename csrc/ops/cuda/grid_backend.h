#pragma once

#include "ops/common/backend.h"
#include "ops/cuda/launches.h"
#include "ops/rules/lion.h"
#include "ops/rules/measures.h"

namespace torchops::cuda {

// The ops as launches on a GPU, or on the CPU that stands in for one in the tests.
template <class Device>
class GridBackend final : public Backend {
 public:
  void adam(const Batch& batch, const StepInputs& inputs) override {
    one_pass<Adam>(batch, inputs);
  }

  void adam_rollback(const Batch& batch, const StepInputs& inputs) override {
    one_pass<AdamRollback>(batch, inputs);
  }

  void lion(const Batch& batch, const StepInputs& inputs) override {
    one_pass<Lion>(batch, inputs);
  }

  void lamb(const Batch& batch, const StepInputs& inputs, Array ratios) override {
    Launches<Device> launches(batch);
    const Array squared_norms = launches.doubles(2 * batch.slots.size());
    const auto second = launches.template room_for<LambApply>();
    launches.tensor_norms(add_up<LambMoments>(launches, inputs), squared_norms);
    launches.pass(second, inputs, squared_norms, ratios);
  }

  void lamb_moments(const Batch& batch, const StepInputs& inputs, Array squared_norms) override {
    Launches<Device> launches(batch);
    launches.tensor_norms(add_up<LambMoments>(launches, inputs), squared_norms);
  }

  void lamb_apply(const Batch& batch, const StepInputs& inputs, Array squared_norms,
                  Array ratios) override {
    one_pass<LambApply>(batch, inputs, squared_norms, ratios);
  }

  void grad_norm(const Batch& batch, Scalar grad_scale, Array norm) override {
    Launches<Device> launches(batch);
    launches.global_norm(add_up<GradSquares>(launches, {.grad_scale = grad_scale}), grad_scale,
                         norm);
  }

  bool all_finite(const Batch& batch) override {
    Launches<Device> launches(batch);
    const Array zero_or_nan = launches.doubles(1);
    launches.global_norm(add_up<FiniteProbe>(launches), {1}, zero_or_nan);
    return launches.wait_and_read(zero_or_nan) == 0;
  }

 private:
  template <template <class> class Rule>
  static void one_pass(const Batch& batch, const StepInputs& inputs, Array squared_norms = {},
                       Array ratios = {}) {
    Launches<Device> launches(batch);
    launches.pass(launches.template room_for<Rule>(), inputs, squared_norms, ratios);
  }

  // Runs a pass, and returns where it leaves the sums of its chunks.
  template <template <class> class Rule>
  static const Sums* add_up(Launches<Device>& launches, const StepInputs& inputs = {}) {
    const auto room = launches.template room_for<Rule>();
    launches.pass(room, inputs);
    return room.chunk_sums;
  }
};

}  // namespace torchops::cuda
