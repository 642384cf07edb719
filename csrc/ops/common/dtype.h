#pragma once

#include <cstdint>

#include "ops/common/rule.h"

namespace torchops {

// The integer types are for skip flags and encodings.h. kNone marks an operand that is absent.
enum class DType : uint8_t {
  kNone,
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt32,
  kInt64,
  kByte,
  kInt8,
  kInt16,
  kOther,
};

TORCHOPS_INLINE constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

TORCHOPS_INLINE constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || is_16_bit(dtype);
}

TORCHOPS_INLINE constexpr bool holds_codes(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kByte;
}

TORCHOPS_INLINE constexpr bool holds_extra_bits(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kInt16;
}

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"none",    "float32", "bfloat16",     "float16",
                                    "float64", "int32",   "int64",        "uint8",
                                    "int8",    "int16",   "another dtype"};
  return kNames[static_cast<int>(dtype)];
}

TORCHOPS_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  return is_16_bit(dtype) || dtype == DType::kInt16 ? 2 : holds_codes(dtype) ? 1 : 0;
}

}  // namespace torchops
