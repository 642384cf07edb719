// The passes of encode_state_ and decode_state_. Each copies one operand to another, so the loads
// and stores that serve the rules do all the work.
#pragma once

#include "ops/common/slots.h"

namespace torchops {

template <Role kFrom, Role kTo, bool kFine = false>
struct Copy {
  template <class T>
  struct Pass {
    using Real = T;
    static constexpr Roles kReads = kRoleSet<kFrom>, kWrites = kRoleSet<kTo>;
    static constexpr int kSums = 0;
    static constexpr bool kConverts = true;
    // Signed and unsigned codes share a pass, which asks the format.
    static constexpr StateCodecs kCodecs = state_codecs(kFine ? Codec::kFineCodes : Codec::kCodes);

    TORCHOPS_INLINE Pass(const CallValues&, const TensorFacts&) {}

    template <class V>
    TORCHOPS_INLINE void update(Element<V>& e) const {
      const V value = kFrom == kWeight ? e.weight : kFrom == kGrad ? e.grad : e.state[0];
      (kTo == kWeight ? e.weight : e.state[0]) = value;
    }
  };
};

// The floats take the gradient's place when they are read, and a free one when they are written.
template <bool kFine>
using EncodeState = Copy<kGrad, kState0, kFine>;
template <bool kFine>
using DecodeState = Copy<kState0, kWeight, kFine>;
using EncodeWeight = Copy<kGrad, kWeight>;
using DecodeWeight = Copy<kWeight, kState0>;

// Calls visit.template operator()<Conversion>() with the one that slots of this format need.
template <class Visit>
void with_conversion(const Format& format, Visit&& visit) {
  const auto either = [&]<class Encode, class Decode>() {
    const bool encodes = format.dtypes[kGrad] != DType::kNone;
    encodes ? visit.template operator()<Encode>() : visit.template operator()<Decode>();
  };
  if (format.has_extra_bits()) {
    either.template operator()<EncodeWeight, DecodeWeight>();
  } else if (format.codec_of(kState0) == Codec::kFineCodes) {
    either.template operator()<EncodeState<true>, DecodeState<true>>();
  } else {
    either.template operator()<EncodeState<false>, DecodeState<false>>();
  }
}

}  // namespace torchops
