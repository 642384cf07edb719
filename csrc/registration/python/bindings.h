// The parts of torchops_ds._C. Bindings take addresses and sizes, never at::Tensor, which would
// tie the binary to one torch release.
#pragma once

#include <pybind11/pybind11.h>

#include "ops/common/errors.h"

namespace torchops {

[[noreturn]] void raise_in_python(ErrorType type, const char* message);

void bind_errors(pybind11::module_& module);
void bind_core(pybind11::module_& module);
void bind_counts(pybind11::module_& module);
void bind_gather(pybind11::module_& module);
void bind_swap(pybind11::module_& module);
void bind_zenflow(pybind11::module_& module);

}  // namespace torchops
