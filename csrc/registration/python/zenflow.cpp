#include <pybind11/stl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>

#include "ops/common/ranges.h"
#include "ops/zenflow/worker.h"
#include "registration/python/bindings.h"
#include "registration/python/gil.h"

namespace torchops {
namespace {

namespace py = pybind11;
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

void submit_lists(uintptr_t address, int64_t slot, double step, const Numbers& lrs,
                  const Numbers& beta1s, const Numbers& beta2s, const Numbers& epss,
                  const Numbers& weight_decays, const Numbers& bias_corrections) {
  const char* op = "zenflow_adam_submit";
  Control control(op, address);
  const int64_t count = control.group_count();
  if (std::fmod(step, 1) != 0) refuse(op, {"step"}, "an integer >= 1", number_text(step));
  Command command{slot};
  for (int64_t group = 0; group < count; ++group) {
    const auto entry = [&](const char* name, const Numbers& values, Range range) {
      if (std::ssize(values) != count) {
        refuse(op, {name}, "length " + std::to_string(count) + " (one for each group)",
               std::to_string(values.size()));
      }
      return checked(op, {name, group}, values[group], range);
    };
    command.groups.push_back(
        {.lr = {entry("lrs", lrs, Range::kRate)},
         .beta1 = {entry("beta1s", beta1s, Range::kBeta)},
         .beta2 = {entry("beta2s", beta2s, Range::kBeta)},
         .eps = {entry("epss", epss, Range::kNonNegative)},
         .weight_decay = {entry("weight_decays", weight_decays, Range::kNonNegative)},
         .step = checked(op, {"step"}, step, Range::kStep),
         .bias_correction = entry("bias_corrections", bias_corrections, Range::kSwitch) != 0});
  }
  control.submit(command, raise_pending_signal);
}

// Its caller has checked the ranges.
StepInputs step_inputs(double lr, double beta1, double beta2, double eps, double weight_decay,
                       bool decoupled_decay, bool bias_correction, bool maximize, double grad_scale,
                       double found_inf, double grad_norm, double max_grad_norm) {
  return {.lr = {lr},
          .beta1 = {beta1},
          .beta2 = {beta2},
          .eps = {eps},
          .weight_decay = {weight_decay},
          .grad_scale = {grad_scale},
          .found_inf = {found_inf},
          .grad_norm = {grad_norm},
          .max_grad_norm = max_grad_norm,
          .decoupled_decay = decoupled_decay,
          .bias_correction = bias_correction,
          .maximize = maximize};
}

void bind_tensors(py::module_& module) {
  py::enum_<DType>(module, "ZenFlowDType")
      .value("float32", DType::kFloat32)
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("float64", DType::kFloat64);
  py::class_<Operand>(module, "ZenFlowOperand")
      .def(py::init<std::string, int64_t, uintptr_t, DType, std::vector<int64_t>>());
  py::class_<Member>(module, "ZenFlowMember")
      .def(py::init<std::vector<int64_t>, decltype(Member::operands), bool, std::optional<uint64_t>,
                    uintptr_t, uintptr_t>());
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
         const std::array<Groups, 2>& slots, std::optional<bool> decoupled_decay) {
        Control control(op, address);
        serve(control, threads, slots, decoupled_decay, raise_pending_signal);
      },
      ReleaseGil());
  module.def("zenflow_fail", [](const char* op, uintptr_t address, const std::string& reason) {
    Control(op, address).fail(reason);
  });
}

void bind_trainer_side(py::module_& module) {
  using namespace py::literals;
  py::class_<StepInputs>(module, "ZenFlowInputs")
      .def(py::init(&step_inputs), "lr"_a, "beta1"_a, "beta2"_a, "eps"_a, "weight_decay"_a,
           "decoupled_decay"_a, "bias_correction"_a, "maximize"_a, "grad_scale"_a = 1.0,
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
    return std::pair(control.submitted(), control.collected());
  });
}

}  // namespace

void bind_zenflow(py::module_& module) {
  module.def("anonymous_file", &anonymous_file);
  bind_tensors(module);
  bind_worker_side(module);
  bind_trainer_side(module);
}

}  // namespace torchops
