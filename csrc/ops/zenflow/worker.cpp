#include "ops/zenflow/worker.h"

#include "ops/common/rules.h"
#include "ops/cpu/cpu_backend.h"

namespace torchops::zenflow {
namespace {

void check_slot(const Control& control, const Groups& groups) {
  if (std::ssize(groups) != control.group_count()) {
    refuse(control.op(), {"handle"},
           std::to_string(control.group_count()) + " registered groups (like the control block)",
           std::to_string(groups.size()));
  }
  OverlapCheck overlap(control.op());
  for (const Group& group : groups) overlap.add(group.call->overlap());
  overlap.run();
}

}  // namespace

void serve(Control& control, PinnedThreads& threads, const std::array<Groups, 2>& slots,
           const FixedInputs& fixed, const Interrupt& interrupt) {
  control.attach();
  try {
    const PinnedThreads::Guest guest(threads);
    for (const Groups& groups : slots) check_slot(control, groups);
    cpu::CpuBackend backend(threads);
    for (Command command; control.next(command, interrupt); control.complete()) {
      for (size_t group = 0; group < command.groups.size(); ++group) {
        StepInputs& inputs = command.groups[group];
        for (const auto& [name, value] : fixed) {
          const int position = declaration(inputs.rule).find(name);
          if (position >= 0) inputs.inputs[position] = {value};
        }
        const Group& tensors = slots[command.slot][group];
        Workload workload = tensors.call->workload();
        std::erase_if(workload.slots, [&](const Slot& slot) {
          return tensors.wanted && !tensors.wanted[slot.number];
        });
        if (!workload.slots.empty()) backend.step(workload, {&inputs, 1});
      }
    }
  } catch (const std::exception& error) {
    control.fail(error.what());
    throw;
  }
}

}  // namespace torchops::zenflow
