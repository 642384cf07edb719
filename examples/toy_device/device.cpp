// A whole PrivateUse1 back end: memory, copies and views. Arithmetic falls back to the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <utility>

#include "streams.h"

namespace toy {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::atomic<bool> has_float64 = false, late_copies = false;
std::atomic<int64_t> transfers = 0, bytes_to_host = 0;
thread_local bool in_fallback = false;

DeviceAllocator allocator;
PinnedAllocator pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  Hooks() { at::RegisterPrivateUse1HooksInterface(this); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return has_context[index]; }
  bool isPinnedPtr(const void* data) const override { return pinned_ledger.holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  // FSDP2 frees and restores the memory of a gathered weight with this.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    const c10::DeviceGuard guard(storage.device());
    streams.finish(queue_of(current_stream(storage.device())));
    c10::DataPtr memory = allocator.allocate(size);
    const size_t kept = std::min(size, storage.nbytes());
    if (kept) allocator.copy_data(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(size);
  }
} hooks;

REGISTER_ALLOCATOR(kType, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::ScalarType supported(std::optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble || has_float64, "the toy device has no float64");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, supported(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, supported(dtype));
}

// A CPU tensor over the same memory.
at::Tensor mapped(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(memory_at(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  transfers += !in_fallback && from.device() != to.device();
  if (!in_fallback && to.is_cpu()) bytes_to_host += from.nbytes();
  // Aliases that Python does not know, as a stream must not wait for the GIL.
  const auto copy = [from = from.tensor_data(), to = to.tensor_data()] {
    const at::AutoDispatchBelowADInplaceOrView on_behalf_of_its_caller;
    mapped(to).copy_(mapped(from));
  };
  const at::Tensor& host = from.is_cpu() ? from : to;
  const c10::StreamId queue = queue_of(current_stream((from.is_cpu() ? to : from).device()));
  if (late_copies && non_blocking && host.is_cpu() && pinned_ledger.holds(host.const_data_ptr())) {
    streams.enqueue(queue, copy);
  } else {
    streams.finish(queue);
    if (!to.is_cpu()) streams.finish(queue_of(current_stream(to.device())));
    copy();
  }
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.set_(to.new_empty(from.sizes()));
  return copy_from(from, to, false);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> device;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensor()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) continue;
    TORCH_CHECK(!tensor.is_cpu(), op.schema().name(),
                ": expected all tensors on the toy device, got one on the CPU");
    TORCH_CHECK(tensor.device() == device.value_or(tensor.device()), op.schema().name(),
                ": expected all tensors on one device, got ", *device, " and ", tensor.device());
    device = tensor.device();
  }
  // The host would have to wait for a number, or for a shape that depends on the data.
  transfers +=
      op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  auto restore =
      c10::make_scope_exit([was = std::exchange(in_fallback, true)] { in_fallback = was; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// Many CPUs take 60 times as long to multiply in 16 bits.
void in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::ScalarType dtype = stack->front().toTensor().scalar_type();
  if (!at::isReducedFloatingType(dtype)) return fallback(op, stack);
  const c10::Device device = stack->front().toTensor().device();
  streams.finish(queue_of(current_stream(device)));
  for (c10::IValue& argument : *stack) {
    if (argument.isTensor()) argument = mapped(argument.toTensor()).to(at::kFloat);
  }
  op.callBoxed(stack);
  const at::Tensor wide = stack->back().toTensor();
  const at::Tensor result = empty(wide.sizes(), dtype, {}, device, {}, {});
  mapped(result).copy_(wide);
  stack->back() = result;
}

// Whether `a.data = b` is allowed, as it is between the CPU and CUDA. A module then keeps its
// parameters when it is moved.
bool is_compatible(const at::Tensor& a, const at::Tensor& b) {
  const auto is_ours = [](const at::Tensor& x) {
    return x.layout() == at::kStrided && !x.is_quantized() && (x.is_cpu() || x.is_privateuseone());
  };
  return is_ours(a) && is_ours(b);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", is_compatible);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", is_compatible);
  m.impl("record_stream", [](at::Tensor&, at::Stream) {});  // late copies keep their tensors
  for (const char* product : {"mm", "addmm"}) {
    m.impl(product, torch::CppFunction::makeFromBoxedFunction<&in_float32>());
  }
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  // These change only sizes and strides, so torch's own serve.
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

// Autocast narrows the products, and leaves every other op alone.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m){
    KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
        KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
            KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
                KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(toy, m) {
  m.def("transfers", [] { return transfers.load(); });
  m.def("bytes_to_host", [] { return bytes_to_host.load(); });
  m.def("has_context", [](int64_t index) { return has_context[index_of(index)].load(); });
  m.def("mapped", [](const at::Tensor& tensor) {  // for collectives.py
    streams.finish(queue_of(current_stream(tensor.device())));
    return at::from_blob(
        memory_at(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
        [kept = tensor.tensor_data()](void*) {}, tensor.scalar_type());
  });
  m.def("pinned_bytes", [] { return pinned_ledger.bytes().current; });
  m.def("finish_copies_late", [](bool late) { late_copies = late; });
  m.def("allow_float64", [](bool allow) { has_float64 = allow; });
}

}  // namespace
}  // namespace toy
