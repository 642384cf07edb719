// A tensor argument as plain data, and how errors speak of it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "ops/common/dtype.h"
#include "ops/common/ranges.h"

namespace torchops {

// An argument of an op, or an item of a list argument.
struct ArgumentName {
  const char* name = "";
  int64_t index = -1;

  std::string text() const;
};

// Throws std::invalid_argument (a ValueError): "op: argument: expected ..., got ...".
[[noreturn]] void refuse(const char* op, ArgumentName argument, const std::string& expected,
                         const std::string& got);

// Returns the value, or refuses it.
double checked(const char* op, ArgumentName argument, double value, Range range);

std::string number_text(double value);
std::string shape_text(std::span<const int64_t> sizes);

// sizes and strides point into the tensor, which must outlive the view.
struct View {
  ArgumentName argument;
  char* data = nullptr;
  const int64_t* size_data = nullptr;
  const int64_t* stride_data = nullptr;
  int64_t rank = 0;
  int64_t numel = 0;
  int64_t extent = 0;  // elements from the first to the last in memory, both included
  DType dtype = DType::kNone;
  bool contiguous = true;

  std::span<const int64_t> sizes() const { return {size_data, static_cast<size_t>(rank)}; }

  // Fills in numel, extent and contiguous.
  void measure() {
    numel = extent = 1;
    for (int64_t d = rank - 1; d >= 0; --d) {
      contiguous &= size_data[d] == 1 || stride_data[d] == numel;
      numel *= size_data[d];
      extent += (size_data[d] - 1) * stride_data[d];
    }
    if (numel == 0) extent = 0;
  }
};

}  // namespace torchops
