// The ops as launches on a GPU.
#include "ops/cuda/launch.h"

#include "ops/common/conversions.h"
#include "ops/common/grad_squares.h"
#include "ops/common/rules.h"
#include "ops/cuda/launches.h"

namespace torchops::cuda {
namespace {

class GpuBackend final : public Backend {
 public:
  void step(const Workload& workload, GroupInputs groups, Passes passes, Array sums,
            Array reports) override {
    Launches launches(workload, groups);
    AllRules::with(groups[0].rule, [&]<class Rule>() {
      if constexpr (TwoPasses<Rule>) {
        if (passes == Passes::kMeasure) {
          launches.tensor_sums(add_up<Rule::template Measure>(launches), sums);
        } else if constexpr (!OnlyMeasures<Rule>) {
          two_passes<Rule>(launches, workload, passes, sums, reports);
        }
      } else {
        launches.pass(launches.room_for<Rule::template Update>());
      }
    });
  }

  void convert(const Workload& workload) override {
    const StepInputs inputs;
    Launches launches(workload, {&inputs, 1});
    with_conversion(workload.slots[0].format, [&]<class Conversion>() {
      launches.pass(launches.room_for<Conversion::template Pass>());
    });
  }

  void grad_norm(const Workload& workload, Scalar grad_scale, Array norm) override {
    const StepInputs inputs{.grad_scale = grad_scale};
    Launches launches(workload, {&inputs, 1});
    launches.global_norm(add_up<GradSquares>(launches), grad_scale, norm);
  }

  bool passes_probe(const Workload& workload, const StepInputs& inputs) override {
    double sum = 0;
    AllRules::with(inputs.rule, [&]<class Rule>() {
      if constexpr (Probes<Rule>) {
        Launches launches(workload, {&inputs, 1});
        const Array total = launches.doubles(1);
        launches.global_norm(add_up<Rule::template Measure>(launches), {1}, total);
        sum = launches.wait_and_read(total);
      }
    });
    return sum == 0;
  }

 private:
  template <class Rule>
  static void two_passes(Launches& launches, const Workload& workload, Passes passes, Array sums,
                         Array reports) {
    const auto second = launches.room_for<Rule::template Update>();
    if (passes == Passes::kWhole) {
      sums = launches.doubles(2 * (size_t(workload.slots.back().number) + 1));
      const auto first = launches.room_for<Rule::template Measure>();
      if constexpr (Rule::kDeclaration.factored) {
        launches.make_factors<Rule::template Statistics>(workload);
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
