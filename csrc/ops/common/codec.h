// The ways to store a state or a weight. A call names them: nothing is guessed from a dtype.
#pragma once

#include <cstdint>

#include "ops/common/inline.h"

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

TORCHOPS_INLINE constexpr bool is_extra_bits(Codec codec) {
  return codec == Codec::kExtra8Bits || codec == Codec::kExtra16Bits;
}

constexpr bool is_low_bits(Codec codec) { return codec == Codec::kMaster || is_extra_bits(codec); }

// A codec for each state, in one number that device code can take for a constant.
enum class StateCodecs : uint32_t {};

constexpr StateCodecs state_codecs(Codec first, Codec second = Codec::kUnsignedCodes,
                                   Codec third = Codec::kUnsignedCodes,
                                   Codec fourth = Codec::kUnsignedCodes) {
  return StateCodecs(int(first) | int(second) << 8 | int(third) << 16 | int(fourth) << 24);
}

TORCHOPS_INLINE constexpr Codec codec_in(StateCodecs codecs, int state) {
  return Codec(uint32_t(codecs) >> 8 * state & 0xff);
}

inline constexpr const char* kCodecNames[] = {
    "floats", "codes", "unsigned_codes", "fine_codes", "master", "extra_8_bits", "extra_16_bits"};

}  // namespace torchops
