#include <pybind11/stl.h>

#include <tuple>

#include "ops/common/overlap.h"
#include "ops/cpu/kernels.h"
#include "registration/cpu.h"
#include "registration/python/bindings.h"
#include "registration/schemas.h"

namespace torchops {
namespace {

// Argument name, address, element size, sizes, strides, and whether it is written.
using Region =
    std::tuple<std::string, uintptr_t, int, std::vector<int64_t>, std::vector<int64_t>, bool>;

// Lends the exact overlap test to the fake and portable kernels. No address is followed.
void check_overlap(const std::string& op, const std::vector<Region>& regions) {
  OverlapCheck check(op.c_str());
  for (const auto& [name, address, width, sizes, strides, written] : regions) {
    View view{.argument = {name.c_str()},
              .data = reinterpret_cast<char*>(address),
              .size_data = sizes.data(),
              .stride_data = strides.data(),
              .rank = static_cast<int64_t>(sizes.size()),
              .dtype = width == 8   ? DType::kFloat64
                       : width == 4 ? DType::kFloat32
                       : width == 2 ? DType::kFloat16
                                    : DType::kByte};
    view.measure();
    check.add(view, written);
  }
  check.run();
}

}  // namespace

void bind_core(pybind11::module_& module) {
  module.def("optimizer_schemas", &optimizer_schemas);
  module.def("check_step_schema", &check_step_schema);
  module.def("register_kernel", [](const std::string& op, const std::string& dispatch_key) {
    register_host_kernel(dispatch_key, op, raise_in_python);
  });
  module.def("check_overlap", &check_overlap);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("supported_instruction_sets", &cpu::supported_instruction_sets);
  module.def("use_instruction_set", &cpu::use_instruction_set);
}

}  // namespace torchops
