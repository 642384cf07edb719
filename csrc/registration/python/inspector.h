// Looks at Python's tensors without at::Tensor, and without running Python code.
#pragma once

#undef TORCH_TARGET_VERSION  // DLPack is a stable ABI of its own, but torch's copy is fenced off
#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ops/common/dtype.h"

namespace torchops {

namespace py = pybind11;

inline py::str interned(std::string_view text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(std::string(text).c_str()));
}

// A tensor's metadata, which lasts until Python code runs.
struct Seen : DLTensor {
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }

  DType type() const {
    if (dtype.code == kDLBfloat) return DType::kBFloat16;
    if (dtype.code == kDLUInt && dtype.bits == 8) return DType::kByte;
    if (dtype.code == kDLInt && dtype.bits <= 16)
      return dtype.bits == 8 ? DType::kInt8 : DType::kInt16;
    if (dtype.code != kDLFloat) return DType::kOther;
    return dtype.bits == 32   ? DType::kFloat32
           : dtype.bits == 16 ? DType::kFloat16
                              : DType::kFloat64;
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < ndim; ++d) count *= shape[d];
    return count;
  }

  bool has_shape(std::span<const int64_t> wanted) const {
    return std::ranges::equal(std::span(shape, ndim), wanted);
  }

  bool is_laid_out_like(const Seen& other) const {
    if (ndim != other.ndim) return false;
    for (int d = 0; d < ndim; ++d) {
      if (shape[d] != other.shape[d] || (shape[d] > 1 && strides[d] != other.strides[d])) {
        return false;
      }
    }
    return true;
  }

  bool is_contiguous() const {
    int64_t count = 1;
    for (int d = ndim - 1; d >= 0; count *= shape[d--]) {
      if (shape[d] > 1 && strides[d] != count) return false;
    }
    return true;
  }
};

// Looks at plain tensors, through the C interface that torch offers for DLPack.
class Inspector {
 public:
  Inspector() {
    const py::module_ torch = py::module_::import("torch");
    tensor_ = torch.attr("Tensor");
    parameter_ = torch.attr("nn").attr("Parameter");
    api_ = py::capsule(tensor_.attr("__dlpack_c_exchange_api__"));
    if (api_->header.version.major != DLPACK_MAJOR_VERSION) api_ = nullptr;
  }

  bool is_plain(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    return type.is(tensor_) || type.is(parameter_);
  }

  std::optional<Seen> try_look(py::handle tensor) const {
    Seen seen;
    if (!api_ || !is_plain(tensor)) return std::nullopt;
    if (api_->dltensor_from_py_object_no_sync(tensor.ptr(), &seen) == 0) return seen;
    PyErr_Clear();
    return std::nullopt;
  }

 private:
  py::object tensor_, parameter_;
  const DLPackExchangeAPI* api_;
};

}  // namespace torchops
