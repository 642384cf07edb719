// Registers the entries of this library under a dispatch key. Python calls it op by op once the
// schemas stand, so an op that another package already serves keeps its kernel.
#pragma once

#include <torch/csrc/stable/library.h>

#include <map>
#include <string>

#include "ops/common/errors.h"
#include "ops/entries/entries.h"

namespace torchops {

// How torch unboxes an argument, and how an entry gets it.
template <class T>
struct Argument {
  using Unboxed = T;
  using Owned = T;
};

template <>
struct Argument<const Tensors&> {
  using Unboxed = const std::vector<Handle>&;
  using Owned = Tensors;
};

template <>
struct Argument<const std::optional<Tensors>&> {
  using Unboxed = const std::optional<std::vector<Handle>>&;
  using Owned = std::optional<Tensors>;
};

inline ErrorRaiser error_raiser = nullptr;

template <auto kEntry>
struct Boxed;

template <class Result, class... Ts, Result (*kEntry)(Ts...)>
struct Boxed<kEntry> {
  static Result call(typename Argument<Ts>::Unboxed... arguments) {
    try {
      return kEntry(static_cast<typename Argument<Ts>::Owned>(arguments)...);
    } catch (const std::exception&) {
      raise_by_type(std::current_exception(), error_raiser);
      throw;
    }
  }
  static constexpr auto kernel = TORCH_BOX(&call);
};

inline void register_kernel(const char* dispatch_key, const std::string& op, ErrorRaiser raise) {
  error_raiser = raise;
  using torch::stable::detail::StableLibrary;
  static const std::map<std::string, void (*)(StableIValue*, uint64_t, uint64_t)> kernels = {
      {"fused_adam_", Boxed<&fused_adam_>::kernel},
      {"fused_lion_", Boxed<&fused_lion_>::kernel},
      {"fused_lamb_", Boxed<&fused_lamb_>::kernel},
      {"grad_norm", Boxed<&grad_norm>::kernel},
      {"_lamb_moments_", Boxed<&lamb_moments_>::kernel},
      {"_lamb_apply_", Boxed<&lamb_apply_>::kernel},
      {"_check_step_", Boxed<&check_step_>::kernel},
      {"multi_tensor_adam", Boxed<&multi_tensor_adam>::kernel},
      {"multi_tensor_lion", Boxed<&multi_tensor_lion>::kernel},
      {"lamb", Boxed<&lamb>::kernel},
      {"adam_update", Boxed<&adam_update>::kernel},
      {"adam_rollback", Boxed<&adam_rollback>::kernel},
  };
  // Never destroyed: at exit, torch's dispatcher may be gone first.
  auto* library =
      new StableLibrary(StableLibrary::Kind::IMPL, "deepspeed", dispatch_key, __FILE__, __LINE__);
  library->impl(op.c_str(), kernels.at(op));
}

}  // namespace torchops
