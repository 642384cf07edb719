#include "registration/python/bindings.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The native core of torchops_ds. Private.";
  torchops::bind_errors(module);
  torchops::bind_core(module);
  torchops::bind_counts(module);
  torchops::bind_gather(module);
  torchops::bind_swap(module);
  torchops::bind_zenflow(module);
}
