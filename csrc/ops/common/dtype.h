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
  kBool,
  kOther,
};

TORCHOPS_INLINE constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

TORCHOPS_INLINE constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat64 || is_16_bit(dtype);
}

// Of the array beside the weight, or of a state's codes. kNone stands for any floats.
TORCHOPS_INLINE constexpr DType dtype_of(Codec codec) {
  switch (codec) {
    case Codec::kFloats:
      return DType::kNone;
    case Codec::kUnsignedCodes:
      return DType::kByte;
    case Codec::kMaster:
      return DType::kFloat32;
    case Codec::kExtra16Bits:
      return DType::kInt16;
    default:
      return DType::kInt8;
  }
}

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"none",    "float32", "bfloat16", "float16",
                                    "float64", "int32",   "int64",    "uint8",
                                    "int8",    "int16",   "bool",     "another dtype"};
  return kNames[static_cast<int>(dtype)];
}

TORCHOPS_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  if (dtype == DType::kFloat64 || dtype == DType::kInt64) return 8;
  if (is_16_bit(dtype) || dtype == DType::kInt16) return 2;
  return dtype == DType::kInt8 || dtype == DType::kByte || dtype == DType::kBool ? 1 : 0;
}

}  // namespace torchops
