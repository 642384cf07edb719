// Registers the entries of this library under a dispatch key. Python calls it op by op once the
// schemas stand, so an op that another package already serves keeps its kernel.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <utility>

#include "ops/common/errors.h"
#include "ops/entries/run.h"

namespace torchops {

inline ErrorRaiser error_raiser = nullptr;

// Torch tells a kernel nothing of which op it serves, so each place in the table gets its own.
template <size_t kPlace>
void kernel_at(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    run_op(optimizer_ops()[kPlace], stack);
  } catch (const std::exception&) {
    raise_by_type(std::current_exception(), error_raiser);
    throw;
  }
}

inline void register_kernel(const char* dispatch_key, const std::string& op, ErrorRaiser raise) {
  error_raiser = raise;
  using torch::stable::detail::StableLibrary;
  static const auto kernels = []<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
    return std::array{&kernel_at<kPlaces>...};
  }(std::make_index_sequence<kMaxOps>());
  const auto kernel = kernels.at(&op_named(op) - optimizer_ops().data());
  // Never destroyed: at exit, torch's dispatcher may be gone first.
  auto* library =
      new StableLibrary(StableLibrary::Kind::IMPL, "deepspeed", dispatch_key, __FILE__, __LINE__);
  library->impl(op.c_str(), kernel);
}

}  // namespace torchops
