// The ways to store a state or a weight. A call names them: nothing is guessed from a dtype.
#pragma once

#include <cstdint>

namespace torchops {

enum class Codec : uint8_t {
  kFloats,
  // For a state. See Note [Codes] and Note [Fine codes].
  kCodes,
  kUnsignedCodes,
  kFineCodes,
  // For a 16-bit weight. See Note [Stale masters] and Note [Extra bits].
  kMaster,
  kExtra8Bits,
  kExtra16Bits,
};

inline constexpr const char* kCodecNames[] = {
    "floats", "codes", "unsigned_codes", "fine_codes", "master", "extra_8_bits", "extra_16_bits"};

}  // namespace torchops
