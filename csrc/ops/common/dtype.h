#pragma once

#include <cstdint>

#include "ops/common/rule.h"

namespace torchops {

// The integer types are for skip flags only. kNone marks an operand that is absent.
enum class DType : uint8_t {
  kNone,
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt32,
  kInt64,
  kByte,
  kOther,
};

TORCHOPS_INLINE constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

TORCHOPS_INLINE constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || is_16_bit(dtype);
}

constexpr const char* float_name(DType dtype) {
  if (is_16_bit(dtype)) return dtype == DType::kFloat16 ? "float16" : "bfloat16";
  return dtype == DType::kFloat64 ? "float64" : "float32";
}

TORCHOPS_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  return is_16_bit(dtype) ? 2 : dtype == DType::kByte ? 1 : 0;
}

}  // namespace torchops
