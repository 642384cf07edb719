#include <pybind11/stl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ops/common/rules.h"
#include "ops/zenflow/worker.h"
#include "registration/python/bindings.h"
#include "registration/python/described.h"
#include "registration/python/gil.h"

namespace torchops {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace zenflow;
using Numbers = std::vector<double>;
using ReleaseGil = py::call_guard<ReleasedGil>;

// Python handles signals on its main thread only. Another thread must not ask for the GIL: at
// interpreter exit that would end it in the middle of this call.
void raise_pending_signal() {
  if (syscall(SYS_gettid) != getpid()) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

// Not os.memfd_create, which a Python that was built against an old C library lacks.
int anonymous_file(const std::string& name) {
  const int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC);
  if (descriptor >= 0) return descriptor;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

// DeepSpeed's call, for Adam.
void submit_lists(uintptr_t address, int64_t slot, double step, const Numbers& lrs,
                  const Numbers& beta1s, const Numbers& beta2s, const Numbers& epss,
                  const Numbers& weight_decays, const Numbers& bias_corrections) {
  const char* op = "zenflow_adam_submit";
  Control control(op, address);
  const int64_t count = control.group_count();
  Command command{slot};
  for (int64_t group = 0; group < count; ++group) {
    StepInputs inputs{.rule = rule_named("adam"), .step = checked(op, {"step"}, step, kStep)};
    const auto take = [&](const char* input, const char* name, const Numbers& values) {
      if (std::ssize(values) != count) {
        refuse(op, {name}, "length " + std::to_string(count) + " (one for each group)",
               std::to_string(values.size()));
      }
      const int position = Adam::kDeclaration.find(input);
      const Range range = Adam::kDeclaration.inputs[position].range;
      inputs.inputs[position] = {checked(op, {name, group}, values[group], range)};
    };
    take("lr", "lrs", lrs);
    take("beta1", "beta1s", beta1s);
    take("beta2", "beta2s", beta2s);
    take("eps", "epss", epss);
    take("weight_decay", "weight_decays", weight_decays);
    take("bias_correction", "bias_corrections", bias_corrections);
    command.groups.push_back(inputs);
  }
  control.submit(command, raise_pending_signal);
}

// Its caller has checked the ranges.
StepInputs step_inputs(const std::string& name, const Numbers& values, bool maximize,
                       double grad_scale, double found_inf, double grad_norm,
                       double max_grad_norm) {
  const int rule = rule_named(name);
  StepInputs inputs{.rule = rule,
                    .grad_scale = {grad_scale},
                    .found_inf = {found_inf},
                    .grad_norm = {grad_norm},
                    .max_grad_norm = max_grad_norm,
                    .maximize = maximize};
  for (int i = 0; i < declaration(rule).input_count(); ++i) inputs.inputs[i] = {values.at(i)};
  return inputs;
}

struct JoinWithoutGil {
  void operator()(PinnedThreads* threads) const {
    const ReleasedGil released;
    delete threads;
  }
};

void bind_worker_side(py::module_& module) {
  py::class_<PinnedThreads, std::unique_ptr<PinnedThreads, JoinWithoutGil>>(module,
                                                                            "ZenFlowThreads")
      .def(py::init<const char*, const std::vector<int64_t>&>());
  module.def("zenflow_announce", [](const char* op, uintptr_t address, int pid) {
    Control(op, address).announce(Process::with_id(pid));
  });
  module.def(
      "zenflow_serve",
      [](const char* op, uintptr_t address, PinnedThreads& threads,
         const std::array<std::vector<std::pair<const DescribedCall*, uintptr_t>>, 2>& given,
         const FixedInputs& fixed) {
        std::array<Groups, 2> slots;
        for (const int slot : {0, 1}) {
          for (const auto& [call, wanted] : given[slot]) {
            slots[slot].push_back({&call->checked->call, reinterpret_cast<const uint8_t*>(wanted)});
          }
        }
        Control control(op, address);
        serve(control, threads, slots, fixed, raise_pending_signal);
      },
      ReleaseGil());
  module.def("zenflow_fail", [](const char* op, uintptr_t address, const std::string& reason) {
    Control(op, address).fail(reason);
  });
}

void bind_trainer_side(py::module_& module) {
  py::class_<StepInputs>(module, "ZenFlowInputs")
      .def(py::init(&step_inputs), "rule"_a, "values"_a, "maximize"_a, "grad_scale"_a = 1.0,
           "found_inf"_a = 0.0, "grad_norm"_a = 0.0, "max_grad_norm"_a = 0.0);
  module.def("zenflow_control_size", &Control::size);
  module.def("zenflow_initialize", &Control::initialize);
  module.def("zenflow_submit_lists", &submit_lists, ReleaseGil());
  module.def(
      "zenflow_submit",
      [](const char* op, uintptr_t address, int64_t slot, const std::vector<StepInputs>& groups) {
        Control(op, address).submit({slot, groups}, raise_pending_signal);
      },
      ReleaseGil());
  module.def(
      "zenflow_wait",
      [](const char* op, uintptr_t address, double timeout_s) {
        return Control(op, address).wait(timeout_s, raise_pending_signal);
      },
      ReleaseGil());
  module.def(
      "zenflow_request_exit",
      [](const char* op, uintptr_t address) { Control(op, address).request_exit(); }, ReleaseGil());
  module.def("zenflow_counts", [](const char* op, uintptr_t address) {
    const Control control(op, address);
    return std::tuple(control.submitted(), control.collected(), control.is_between_updates());
  });
}

}  // namespace

void bind_zenflow(py::module_& module) {
  module.def("anonymous_file", &anonymous_file);
  bind_worker_side(module);
  bind_trainer_side(module);
}

}  // namespace torchops
