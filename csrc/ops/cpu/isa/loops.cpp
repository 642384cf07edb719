// The loops over the rules. Compiled once for each instruction set, named by TORCHOPS_ISA.
#include <type_traits>

#include "ops/common/element.h"
#include "ops/common/prefetch.h"
#include "ops/cpu/isa/factors.h"
#include "ops/cpu/isa/memory.h"

namespace torchops::cpu {
namespace {

constexpr DType kNone = DType::kNone, kFloat32 = DType::kFloat32, kFloat64 = DType::kFloat64,
                kBFloat16 = DType::kBFloat16, kFloat16 = DType::kFloat16, kInt8 = DType::kInt8;

// The formats that training mostly uses get a loop of their own with every branch folded away.
// The others share one that tests the dtypes as it goes, and gives the same bits.
template <Format kFormat>
struct FixedFormat {
  static constexpr bool kFixed = true;
  TORCHOPS_INLINE static constexpr Format get(const Span&) { return kFormat; }
};

struct AnyFormat {
  static constexpr bool kFixed = false;
  TORCHOPS_INLINE static Format get(const Span& span) { return span.format; }
};

constexpr Format format_of(DType weight, DType grad, DType state, Codec low_bits = Codec::kFloats,
                           DType copy = kNone) {
  return {{weight, grad, state, state, state, state, copy}, {low_bits}};
}

constexpr Format stochastic(Format format, Stochastic which = Stochastic::kBFloat16) {
  format.codecs.stochastic = which;
  return format;
}

constexpr Format kAllFloat32 = format_of(kFloat32, kFloat32, kFloat32);
constexpr Format kAllFloat64 = format_of(kFloat64, kFloat64, kFloat64);
constexpr Format kAllBFloat16 = format_of(kBFloat16, kBFloat16, kBFloat16);
constexpr Format kStochastic = stochastic(kAllBFloat16);
constexpr Format kMastered = format_of(kFloat32, kBFloat16, kFloat32, Codec::kMaster, kBFloat16);
constexpr Format kHalf = stochastic(format_of(kFloat16, kFloat16, kFloat32), Stochastic::kAll16Bit);
constexpr Format kCopied = format_of(kFloat32, kFloat32, kFloat32, Codec::kFloats, kFloat32);
constexpr Format kWideSums = format_of(kFloat32, kBFloat16, kFloat32);
constexpr Format kWideSumsOfHalves = format_of(kFloat32, kFloat16, kFloat32);
constexpr Format kSplitMaster =
    format_of(kBFloat16, kBFloat16, kFloat32, Codec::kExtra16Bits, DType::kInt16);
constexpr Format kSplitFloats = format_of(kBFloat16, kFloat32, kFloat32, Codec::kExtra8Bits, kInt8);

template <class Rule>
constexpr Format with_codes(Format format) {
  return in_8_bits(format, kCodecsOf<Rule>, Rule::kReads | Rule::kWrites);
}

template <class Rule>
constexpr Format kSevenBytes =
    with_codes<Rule>(format_of(kBFloat16, kBFloat16, kNone, Codec::kExtra8Bits, kInt8));
template <class Rule>
constexpr Format kSixBytes = with_codes<Rule>(kStochastic);
template <class Rule>
constexpr Format kFloat32Codes = with_codes<Rule>(kAllFloat32);

constexpr Format with_first_codec(Codec codec) {
  return in_8_bits(kAllFloat32, state_codecs(codec), kRoleSet<kState0>);
}

template <class Source>
constexpr bool kStreamsCopy = std::is_same_v<Source, FixedFormat<kCopied>>;

template <class Source, Format... kFormats>
constexpr bool kIsAmong = (std::is_same_v<Source, FixedFormat<kFormats>> || ...);

template <class Rule, class Source>
using MemoryFor =
    std::conditional_t<(kIsAmong<Source, kStochastic, kSevenBytes<Rule>, kSixBytes<Rule>> ||
                        (kIsAmong<Source, kAllBFloat16> && !kNarrowsBFloat16InHardware)),
                       EvenOddMemory<Source>,
                       std::conditional_t<kStreamsCopy<Source>, StreamedCopyMemory<Source>,
                                          OrderedMemory<typename Rule::Real, Source>>>;

// Hardware prefetchers stop at each page, and with five streams that is often. A pass with few
// streams must look further ahead to have as many bytes on their way.
template <class Rule>
constexpr int kPrefetchBytes = contains(Rule::kReads, kState0) ? 1024 : 4096;

template <class Rule>
TORCHOPS_INLINE void prefetch_ahead(const Span& span, const Format& format, int64_t index,
                                    int count) {
  const Roles roles = loaded_roles<Rule>(format) | stored_roles<Rule>(format);
#pragma GCC unroll 7
  for (int role = 0; role < kRoleCount; ++role) {
    if (!contains(roles, Role(role))) continue;
    const int width = size_of(format.dtypes[role]);
    const auto ahead =
        reinterpret_cast<uintptr_t>(span.to_prefetch[role]) + index * width + kPrefetchBytes<Rule>;
#pragma GCC unroll 8
    for (int byte = 0; byte < count * width; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }
}

// Adds the kBlock partial sums as a binary tree.
template <class Memory, class T>
TORCHOPS_INLINE T fold(const Pair<T>* partials) {
  constexpr int kLanes = Pair<T>::kLanes;
  T stored[kBlock], lanes[kBlock];
  memcpy(stored, partials, sizeof stored);
#pragma GCC unroll 32
  for (int i = 0; i < kBlock; ++i)
    lanes[i - i % kLanes + Memory::element_in(i % kLanes)] = stored[i];
#pragma GCC unroll 5
  for (int half = kBlock / 2; half > 0; half /= 2) {
#pragma GCC unroll 16
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

template <class Rule, class Source>
__attribute__((noinline)) void loop(const Rule& shared_rule, const Span& shared_span,
                                    double* sums) {
  using T = typename Rule::Real;
  using V = Pair<T>;
  using Memory = MemoryFor<Rule, Source>;
  constexpr int kParts = kBlock / V::kLanes;
  constexpr int kSums = Rule::kSums;
  // Local copies, so the compiler knows that no store changes them.
  const Rule rule = shared_rule;
  const Span span = shared_span;
  const bool has_codes = std::is_same_v<T, float> && Source::get(span).has_codes();
  const int stride = has_codes ? kCodeBlock : kBlock;
  DecodedBlock decoded;
  [[maybe_unused]] std::conditional_t<ReadsFactors<Rule>, TileFactors<Rule>, int> maker;
  [[maybe_unused]] const T* factors;

  for (int64_t tile = 0; tile < span.count; tile += kTile) {
    const int64_t end = tile + kTile < span.count ? tile + kTile : span.count;
    V partials[kSums + 1][kParts] = {};
    if constexpr (ReadsFactors<Rule>) factors = maker.make(shared_rule, shared_span, tile);
    for (int64_t first = tile; first < end; first += stride) {
      prefetch_ahead<Rule>(span, kStreamsCopy<Source> ? kAllFloat32 : Source::get(span), first,
                           stride);
      if (has_codes) {
        Source::kFixed ? decoded.decode<Rule>(span, Source::get(span), first)
                       : decode_apart<Rule>(decoded, shared_span, first);
      }
      const int64_t last = has_codes && end < first + stride ? end : first + stride;
      for (int64_t block = first; block < last; block += kBlock) {
        for (int part = 0; part < kParts; ++part) {
          Memory memory{span, block + part * V::kLanes, decoded};
          if constexpr (ReadsFactors<Rule>) memory.factors_of_tile = factors;
          V terms[kSums + 1];
          run_rule(rule, memory, terms);
#pragma GCC unroll 2
          for (int sum = 0; sum < kSums; ++sum) {
            if constexpr (!Source::kFixed) {  // padding may hold anything, and must not count
              terms[sum] = select(V::lane_numbers() < V(end - memory.index), terms[sum], V(0));
            }
            partials[sum][part] = partials[sum][part] + terms[sum];
          }
        }
      }
      if (has_codes) {
        Source::kFixed ? decoded.encode<Rule>(span, Source::get(span), first)
                       : encode_apart<Rule>(decoded, shared_span, first);
      }
    }
    for (int sum = 0; sum < kSums; ++sum) sums[sum] += fold<Memory>(partials[sum]);
  }
  if constexpr (kStreamsCopy<Source>) finish_streaming();
}

// Runs the loop that is fixed to kFormat, if the span agrees with it in all that the rule touches.
template <Format kFormat, class Rule>
bool try_fixed(const Rule& rule, const Span& span, double* sums) {
  constexpr Roles kRoles = loaded_roles<Rule>(kFormat) | stored_roles<Rule>(kFormat);
  const Format& format = span.format;
  if (span.count % kBlock != 0 || format.codecs.weight != kFormat.codecs.weight ||
      (loaded_roles<Rule>(format) | stored_roles<Rule>(format)) != kRoles) {
    return false;
  }
  for (int role = 0; role < kRoleCount; ++role) {
    const DType dtype = format.dtypes[role];
    if (contains(kRoles, Role(role)) && dtype != kFormat.dtypes[role]) return false;
    const bool is_rounded =
        contains(Rule::kWrites, Role(role)) && !(role == kWeight && kFormat.has_extra_bits());
    if (is_rounded && format.rounds_at_random(dtype) != kFormat.rounds_at_random(dtype))
      return false;
  }
  loop<Rule, FixedFormat<kFormat>>(rule, span, sums);
  return true;
}

template <class Rule>
void run(const Rule& rule, const Span& span, double* sums) {
  if constexpr (std::is_same_v<typename Rule::Real, double>) {
    if (try_fixed<kAllFloat64>(rule, span, sums)) return;
  } else if constexpr (Converts<Rule>) {
    constexpr bool kOfWeights = std::is_same_v<Rule, EncodeWeight::Pass<float>> ||
                                std::is_same_v<Rule, DecodeWeight::Pass<float>>;
    if (try_fixed<kOfWeights ? kSplitFloats : kFloat32Codes<Rule>>(rule, span, sums)) return;
    if constexpr (!kOfWeights && !HasFineCodes<Rule>) {
      if (try_fixed<with_first_codec(Codec::kUnsignedCodes)>(rule, span, sums)) return;
    }
  } else if constexpr (std::is_same_v<Rule, RowSquares<float>>) {
    if (try_fixed<kAllFloat32>(rule, span, sums)) return;
    if (try_fixed<kWideSums>(rule, span, sums)) return;
    if (try_fixed<kWideSumsOfHalves>(rule, span, sums)) return;
  } else {
    if (try_fixed<kAllFloat32>(rule, span, sums)) return;
    if (try_fixed<kAllBFloat16>(rule, span, sums)) return;
    if (try_fixed<kHalf>(rule, span, sums)) return;
    if constexpr (Rule::kWrites != 0) {
      if (try_fixed<kStochastic>(rule, span, sums)) return;
    }
    if constexpr (contains(Rule::kReads | Rule::kWrites, kWeight)) {
      if (try_fixed<kMastered>(rule, span, sums)) return;
      if (try_fixed<kSevenBytes<Rule>>(rule, span, sums)) return;
      if (try_fixed<kSplitMaster>(rule, span, sums)) return;
    }
    if constexpr (contains(Rule::kReads, kState0) && Rule::kWrites != 0) {
      if (try_fixed<kSixBytes<Rule>>(rule, span, sums)) return;
      if (try_fixed<kFloat32Codes<Rule>>(rule, span, sums)) return;
    }
    if constexpr (requires { Rule::kOftenCopies; }) {
      const bool aligned = reinterpret_cast<uintptr_t>(span.data[kCopy]) % kVectorBytes == 0;
      if (aligned && try_fixed<kCopied>(rule, span, sums)) return;
    }
  }
  loop<Rule, AnyFormat>(rule, span, sums);
}

template <class... All>
constexpr Kernels make_kernels(std::tuple<Kernel<All>...>*) {
  return {Kernel<All>{&run<All>}...};
}

}  // namespace

#define TORCHOPS_JOIN(a, b) a##b
#define TORCHOPS_KERNELS_OF(isa) TORCHOPS_JOIN(isa, _kernels)

// constinit: no code of this instruction set may run as the library loads.
extern constinit const Kernels TORCHOPS_KERNELS_OF(TORCHOPS_ISA) =
    make_kernels(static_cast<Kernels*>(nullptr));

}  // namespace torchops::cpu
