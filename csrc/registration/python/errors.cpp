// See Note [Errors keep their type].
#include "ops/common/errors.h"

#include <stdlib.h>
#include <unistd.h>

#include <cstdio>

#include "registration/python/bindings.h"

namespace torchops {
namespace {

namespace py = pybind11;

void set_python_error(ErrorType type, const char* message) {
  if (type == ErrorType::kDeviceMemory) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), message);
  } else {
    py::set_error(type == ErrorType::kValue ? PyExc_ValueError : PyExc_MemoryError, message);
  }
}

// Python ignores what a finalizer or an exit handler raises, and offers no way to set the status.
void fail_at_exit() {
  static pid_t failed = 0;  // a forked child inherits the handler, but has lost nothing
  failed = getpid();
  [[maybe_unused]] static const int registered = on_exit(
      [](int status, void*) {
        if (status != 0 || failed != getpid()) return;
        std::fflush(nullptr);
        _exit(EXIT_FAILURE);
      },
      nullptr);
}

}  // namespace

void raise_in_python(ErrorType type, const char* message) {
  const py::gil_scoped_acquire gil;
  set_python_error(type, message);
  throw py::error_already_set();
}

void bind_errors(py::module_& module) {
  // Local, so that it comes before any translator of torch's.
  py::register_local_exception_translator(
      [](std::exception_ptr error) { raise_by_type(error, set_python_error); });
  module.def("error_raiser", [] { return reinterpret_cast<uintptr_t>(&raise_in_python); });
  module.def("fail_at_exit", &fail_at_exit);
}

}  // namespace torchops
