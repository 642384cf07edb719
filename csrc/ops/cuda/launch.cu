// The ops as launches on a GPU.
#include "ops/cuda/launch.h"

#include "ops/common/grad_squares.h"
#include "ops/common/rules.h"
#include "ops/cuda/launches.h"

namespace torchops::cuda {
namespace {

class GpuBackend final : public Backend {
 public:
  void step(const Batch& batch, GroupInputs groups, Part part, Array sums, Array reports) override {
    Launches launches(batch, groups);
    AllRules::with(groups[0].rule, [&]<class Rule>() {
      if constexpr (TwoPasses<Rule>) {
        two_passes<Rule>(launches, batch, part, sums, reports);
      } else {
        launches.pass(launches.room_for<Rule::template Update>());
      }
    });
  }

  void grad_norm(const Batch& batch, Scalar grad_scale, Array norm) override {
    const StepInputs inputs{.grad_scale = grad_scale};
    Launches launches(batch, {&inputs, 1});
    launches.global_norm(add_up<GradSquares>(launches), grad_scale, norm);
  }

  bool passes_probe(const Batch& batch, const StepInputs& inputs) override {
    double sum = 0;
    AllRules::with(inputs.rule, [&]<class Rule>() {
      if constexpr (Probes<Rule>) {
        Launches launches(batch, {&inputs, 1});
        const Array total = launches.doubles(1);
        launches.global_norm(add_up<Rule::template Measure>(launches), {1}, total);
        sum = launches.wait_and_read(total);
      }
    });
    return sum == 0;
  }

 private:
  template <class Rule>
  static void two_passes(Launches& launches, const Batch& batch, Part part, Array sums,
                         Array reports) {
    if (part == Part::kMeasure) {
      return launches.tensor_sums(add_up<Rule::template Measure>(launches), sums);
    }
    const auto second = launches.room_for<Rule::template Update>();
    if (part == Part::kWhole) {
      sums = launches.doubles(2 * (size_t(batch.slots.back().number) + 1));
      const auto first = launches.room_for<Rule::template Measure>();
      if constexpr (Rule::kDeclaration.factored) {
        launches.make_factors<Rule::template Statistics>(batch);
      }
      launches.pass(first);
      launches.tensor_sums(first.chunk_sums, sums);
    }
    launches.pass(second, Report<Rule>{sums, reports});
  }

  // Runs a pass, and returns where it leaves the sums of its chunks.
  template <template <class> class Rule>
  static const Sums* add_up(Launches& launches) {
    const auto room = launches.room_for<Rule>();
    launches.pass(room);
    return room.chunk_sums;
  }
};

}  // namespace

Backend& gpu_backend() {
  static GpuBackend instance;
  return instance;
}

}  // namespace torchops::cuda
