#include "ops/zenflow/worker.h"

#include "ops/common/overlap.h"
#include "ops/common/rules.h"
#include "ops/common/walk.h"
#include "ops/cpu/cpu_backend.h"

namespace torchops::zenflow {
namespace {

// A group as the back end takes it.
class Plan {
 public:
  Plan(const char* op, const std::vector<Member>& members, OverlapCheck& overlap)
      : members_(members) {
    for (const Member& member : members) add(op, member, overlap);
  }

  // The members that are wanted now.
  const Batch& batch() {
    batch_.slots.clear();
    for (size_t i = 0; i < slots_.size(); ++i) {
      const auto* wanted = reinterpret_cast<const uint8_t*>(members_[i].wanted);
      if (!wanted || *wanted) batch_.slots.push_back(slots_[i]);
    }
    return batch_;
  }

 private:
  void add(const char* op, const Member& member, OverlapCheck& overlap) {
    Slot slot{.step = reinterpret_cast<float*>(member.step), .rounding_key = member.rounding_key};
    if (member.stochastic) slot.format.stochastic = Stochastic::kAll16Bit;
    for (size_t i = 0; i < member.scales.size(); ++i)
      slot.scales[i] = reinterpret_cast<uint8_t*>(member.scales[i]);
    slot.format.has_master = member.has_master;
    View views[kRoleCount];
    SlotViews present{};
    for (int role = 0; role < kRoleCount; ++role) {
      const auto& operand = member.operands[role];
      if (!operand) continue;
      View& view = views[role] = {.argument = {operand->name.c_str(), operand->index},
                                  .data = reinterpret_cast<char*>(operand->address),
                                  .size_data = member.sizes.data(),
                                  .stride_data = operand->strides.data(),
                                  .rank = std::ssize(member.sizes),
                                  .dtype = operand->dtype};
      view.measure();
      overlap.add(view, role != kGrad);
      present[role] = &view;
      slot.data[role] = view.data;
      slot.format.dtypes[role] = view.dtype;
    }
    slot.numel = views[kWeight].numel;
    if (const auto walk = plan_walk(op, views[kWeight], present)) {
      slot.walk = static_cast<int32_t>(batch_.walks.size());
      batch_.walks.push_back(*walk);
    }
    slots_.push_back(slot);
  }

  const std::vector<Member>& members_;
  std::vector<Slot> slots_;
  Batch batch_;
};

std::vector<Plan> plan_slot(const Control& control, const Groups& groups) {
  if (std::ssize(groups) != control.group_count()) {
    refuse(control.op(), {"handle"},
           std::to_string(control.group_count()) + " registered groups (like the control block)",
           std::to_string(groups.size()));
  }
  std::vector<Plan> plans;
  OverlapCheck overlap(control.op());
  for (const auto& members : groups) plans.emplace_back(control.op(), members, overlap);
  overlap.run();
  return plans;
}

}  // namespace

void serve(Control& control, PinnedThreads& threads, const std::array<Groups, 2>& slots,
           const FixedInputs& fixed, const Interrupt& interrupt) {
  control.attach();
  try {
    const PinnedThreads::Guest guest(threads);
    std::vector<Plan> plans[2] = {plan_slot(control, slots[0]), plan_slot(control, slots[1])};
    cpu::CpuBackend backend(threads);
    for (Command command; control.next(command, interrupt); control.complete()) {
      for (size_t group = 0; group < command.groups.size(); ++group) {
        StepInputs& inputs = command.groups[group];
        for (const auto& [name, value] : fixed) {
          const int position = declaration(inputs.rule).find(name);
          if (position >= 0) inputs.inputs[position] = {value};
        }
        const Batch& batch = plans[command.slot][group].batch();
        if (!batch.slots.empty()) backend.step(batch, {&inputs, 1});
      }
    }
  } catch (const std::exception& error) {
    control.fail(error.what());
    throw;
  }
}

}  // namespace torchops::zenflow
