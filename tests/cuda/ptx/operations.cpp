// What each instruction does, after NVIDIA's "Parallel Thread Execution ISA".
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <unordered_map>

#include "machine.h"

namespace ptx {
namespace {

template <class T>
using Unsigned = std::make_unsigned_t<T>;

template <class T>
T from_register(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>)
    return std::bit_cast<float>(uint32_t(bits));
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<double>(bits);
  else
    return T(bits);
}

// A signed value fills a wider register with its sign. A GPU's float arithmetic gives one NaN only.
template <class T>
uint64_t to_register(T value) {
  if constexpr (std::is_same_v<T, float>)
    return value == value ? std::bit_cast<uint32_t>(value) : 0x7fffffff;
  else if constexpr (std::is_same_v<T, double>)
    return std::bit_cast<uint64_t>(value);
  else
    return uint64_t(value);
}

std::unordered_map<std::string, Operation> table;

// The first operand gets function(the others), whose types are those of its parameters.
template <class Function, class Result, class... Types>
void define_by(const std::string& name, Result (Function::*)(Types...) const) {
  table[name] = {Operation::kNext, [](Warp& warp, const Instruction& instruction, Lanes lanes) {
                   [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
                     Row& result = warp.registers[instruction.operands[0]];
                     const Row* sources[] = {&warp[instruction.operands[kPlaces + 1]]...};
                     for_each_lane(lanes, [&](int lane) {
                       result[lane] = to_register(
                           Function()(from_register<Types>((*sources[kPlaces])[lane])...));
                     });
                   }(std::index_sequence_for<Types...>());
                 }};
}

template <class Function>
void define(const std::string& name, Function) {
  define_by(name, &Function::operator());
}

template <class T>
void define_comparisons(const std::string& type) {
  define("setp.eq" + type, [](T a, T b) { return a == b; });
  define("setp.ne" + type, [](T a, T b) { return a < b || a > b; });
  define("setp.lt" + type, [](T a, T b) { return a < b; });
  define("setp.le" + type, [](T a, T b) { return a <= b; });
  define("setp.gt" + type, [](T a, T b) { return a > b; });
  define("setp.ge" + type, [](T a, T b) { return a >= b; });
}

template <class T>
void define_bits(const std::string& type) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  define_comparisons<T>(type);
  define("and" + type, [](T a, T b) { return T(a & b); });
  define("or" + type, [](T a, T b) { return T(a | b); });
  define("xor" + type, [](T a, T b) { return T(a ^ b); });
  define("not" + type, [](T a) { return T(~a); });
  define("shl" + type, [](T a, uint32_t by) { return T(by < kBits ? a << by : 0); });
  define("clz" + type, [](T a) { return std::countl_zero(a); });
  define("bfi" + type, [](T field, T into, uint32_t at, uint32_t count) {
    at &= 255, count &= 255;
    if (at >= kBits) return into;
    const T mask = T((count >= kBits ? ~0ull : (1ull << count) - 1) << at);
    return T((into & ~mask) | (field << at & mask));
  });
}

template <class T>
void define_integer(const std::string& type) {
  using U = uint64_t;  // whose overflow is defined
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  constexpr uint32_t kBits = 8 * sizeof(T);
  define_comparisons<T>(type);
  define("add" + type, [](U a, U b) { return T(a + b); });
  define("sub" + type, [](U a, U b) { return T(a - b); });
  define("neg" + type, [](U a) { return T(-a); });
  define("abs" + type, [](T a) { return T(a > 0 ? U(a) : -U(a)); });
  define("min" + type, [](T a, T b) { return std::min(a, b); });
  define("max" + type, [](T a, T b) { return std::max(a, b); });
  define("mul.lo" + type, [](U a, U b) { return T(a * b); });
  define("mul.hi" + type, [](T a, T b) { return T(Wide(a) * b >> kBits); });
  define("mul.wide" + type, [](T a, T b) { return U(a) * U(b); });
  define("mad.lo" + type, [](U a, U b, U c) { return T(a * b + c); });
  define("mad.wide" + type, [](T a, T b, U c) { return U(a) * U(b) + c; });
  define("div" + type, [](T a, T b) { return b ? T(a / b) : throw Fault("a division by 0"); });
  define("rem" + type, [](T a, T b) { return b ? T(a % b) : throw Fault("a division by 0"); });
  define("shr" + type, [](T a, uint32_t by) { return T(Wide(a) >> std::min(by, +kBits)); });
  // What lies beyond the operand is its sign, if it has one. So is what lies beyond the field.
  define("bfe" + type, [](T a, uint8_t at, uint8_t count) {
    const int unused = 128 - std::min<int>(count, kBits);
    return count ? T(Wide(Wide(a) >> std::min<int>(at, kBits) << unused) >> unused) : T(0);
  });
  define("cvt.rn.f32" + type, [](T a) { return float(a); });
  define("cvt.rn.f64" + type, [](T a) { return double(a); });
  define("cvt.rzi" + type + ".f64", [](double a) {
    using Limits = std::numeric_limits<T>;
    return a != a                       ? T(0)
           : a <= double(Limits::min()) ? Limits::min()
           : a >= double(Limits::max()) ? Limits::max()
                                        : T(a);
  });
  define("cvt" + type + ".u8", [](uint8_t a) { return T(a); });
  define("cvt" + type + ".s8", [](int8_t a) { return T(a); });
  define("cvt" + type + ".u16", [](uint16_t a) { return T(a); });
  define("cvt" + type + ".s16", [](int16_t a) { return T(a); });
  define("cvt" + type + ".u32", [](uint32_t a) { return T(a); });
  define("cvt" + type + ".s32", [](int32_t a) { return T(a); });
  define("cvt" + type + ".u64", [](uint64_t a) { return T(a); });
  define("cvt" + type + ".s64", [](int64_t a) { return T(a); });
}

// No arithmetic without `.rn`: the assembler would be free to contract that.
template <class T>
void define_float(const std::string& type) {
  define_comparisons<T>(type);
  define("setp.equ" + type, [](T a, T b) { return !(a < b || a > b); });
  define("setp.neu" + type, [](T a, T b) { return a != b; });
  define("setp.ltu" + type, [](T a, T b) { return !(a >= b); });
  define("setp.leu" + type, [](T a, T b) { return !(a > b); });
  define("setp.gtu" + type, [](T a, T b) { return !(a <= b); });
  define("setp.geu" + type, [](T a, T b) { return !(a < b); });
  define("setp.nan" + type, [](T a, T b) { return std::isunordered(a, b); });
  define("setp.num" + type, [](T a, T b) { return !std::isunordered(a, b); });
  define("add.rn" + type, [](T a, T b) { return a + b; });
  define("sub.rn" + type, [](T a, T b) { return a - b; });
  define("mul.rn" + type, [](T a, T b) { return a * b; });
  define("div.rn" + type, [](T a, T b) { return a / b; });
  define("fma.rn" + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define("rcp.rn" + type, [](T a) { return 1 / a; });
  define("sqrt.rn" + type, [](T a) { return std::sqrt(a); });
  define("neg" + type, [](T a) { return -a; });
  define("abs" + type, [](T a) { return std::abs(a); });
  define("min" + type, [](T a, T b) { return std::fmin(a, b); });
  define("max" + type, [](T a, T b) { return std::fmax(a, b); });
  define("copysign" + type, [](T sign, T a) { return std::copysign(a, sign); });
  define("cvt.rzi" + type + type, [](T a) { return std::trunc(a); });
}

void define_conversions() {
  define("cvt.f64.f32", [](float a) { return double(a); });
  define("cvt.rn.f32.f64", [](double a) { return float(a); });
  define("cvt.f32.f16", [](uint16_t a) { return float(c10::Half(a, c10::Half::from_bits())); });
  define("cvt.f32.bf16", [](uint16_t a) { return uint32_t(a) << 16; });
  define("cvt.rn.f16.f32", [](float a) { return uint16_t(a == a ? c10::Half(a).x : 0x7fff); });
  define("cvt.rn.bf16.f32", [](float a) { return uint16_t(a == a ? c10::BFloat16(a).x : 0x7fff); });
  // It looks at the upper word only, and gives only that.
  define("rcp.approx.ftz.f64", [](uint64_t a) {
    return std::bit_cast<uint64_t>(1 / std::bit_cast<double>(a >> 32 << 32)) >> 32 << 32;
  });
}

template <class Part, int kParts>
void split(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Row whole = warp[instruction.operands[kParts]];
  for (int part = 0; part < kParts; ++part) {
    Row& result = warp.registers[instruction.operands[part]];
    for_each_lane(lanes,
                  [&](int lane) { result[lane] = Part(whole[lane] >> part * 8 * sizeof(Part)); });
  }
}

void define_moves() {
  for (const std::string type :
       {".b16", ".u16", ".s16", ".b32", ".u32", ".s32", ".f32", ".b64", ".u64", ".s64", ".f64"}) {
    define("mov" + type, [](uint64_t a) { return a; });
    define("selp" + type, [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
  }
  for (const char* name :
       {"cvta.to.global.u64", "cvta.global.u64", "cvta.param.u64", "cvta.to.param.u64"}) {
    define(name, [](uint64_t address) { return address; });
  }
  define("join.b32.v2", [](uint16_t low, uint16_t high) { return low | uint32_t(high) << 16; });
  define("join.b64.v2", [](uint32_t low, uint32_t high) { return low | uint64_t(high) << 32; });
  table["split.b32.v2"] = {Operation::kNext, split<uint16_t, 2>};
  table["split.b64.v2"] = {Operation::kNext, split<uint32_t, 2>};
  define("prmt.b32", [](uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i, choices >>= 4) {
      const auto byte = int8_t((low | uint64_t(high) << 32) >> (choices & 7) * 8);
      result |= uint32_t(uint8_t(choices & 8 ? byte >> 7 : byte)) << i * 8;
    }
    return result;
  });
  define("shf.l.wrap.b32", [](uint32_t low, uint32_t high, uint32_t by) {
    return uint32_t((low | uint64_t(high) << 32) << by % 32 >> 32);
  });
  define("shf.r.wrap.b32", [](uint32_t low, uint32_t high, uint32_t by) {
    return uint32_t((low | uint64_t(high) << 32) >> by % 32);
  });
  define("mov.pred", [](bool a) { return a; });
  define("not.pred", [](bool a) { return !a; });
  define("and.pred", [](bool a, bool b) { return a && b; });
  define("or.pred", [](bool a, bool b) { return a || b; });
  define("xor.pred", [](bool a, bool b) { return a != b; });
}

// The operands are the address, and then the values.
template <class T, int kCount, Space kSpace, bool kWrite>
void transfer(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const Row& addresses = warp[instruction.operands[0]];
  for_each_lane(lanes, [&](int lane) {
    char* memory =
        warp.reach(kSpace, addresses[lane] + instruction.offset, kCount * sizeof(T), lane, kWrite);
    for (int i = 0; i < kCount; ++i, memory += sizeof(T)) {
      const int64_t operand = instruction.operands[1 + i];
      if constexpr (kWrite) {
        std::memcpy(memory, &warp[operand][lane], sizeof(T));
      } else {
        T value;
        std::memcpy(&value, memory, sizeof value);
        warp.registers[operand][lane] = to_register(value);
      }
    }
  });
}

template <class T, Space kSpace>
void define_transfers_in(const std::string& space, const std::string& type) {
  table["ld" + space + type] = {Operation::kNext, transfer<T, 1, kSpace, false>};
  table["st" + space + type] = {Operation::kNext, transfer<Unsigned<T>, 1, kSpace, true>};
  table["ld" + space + ".v2" + type] = {Operation::kNext, transfer<T, 2, kSpace, false>};
  table["st" + space + ".v2" + type] = {Operation::kNext, transfer<Unsigned<T>, 2, kSpace, true>};
  table["ld" + space + ".v4" + type] = {Operation::kNext, transfer<T, 4, kSpace, false>};
  table["st" + space + ".v4" + type] = {Operation::kNext, transfer<Unsigned<T>, 4, kSpace, true>};
}

template <class T>
void define_transfers(std::initializer_list<std::string> types) {
  for (const std::string& type : types) {
    define_transfers_in<T, Space::kGeneric>("", type);
    define_transfers_in<T, Space::kGlobal>(".global", type);
    define_transfers_in<T, Space::kShared>(".shared", type);
    define_transfers_in<T, Space::kArguments>(".param", type);
  }
}

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// The operands are the result, whether its source was in range, the value, the step, the bounds of
// a segment, and the threads that take part.
template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& instruction, Lanes lanes) {
  const int64_t* operands = instruction.operands;
  const Row values = warp[operands[2]];
  for_each_lane(lanes, [&](int lane) {
    const int step = warp[operands[3]][lane] & 31;
    const int bounds = warp[operands[4]][lane], segment = bounds >> 8 & 31;
    const int first = lane & segment, last = first | (bounds & 31 & ~segment);
    const int wanted = kMode == kUp          ? lane - step
                       : kMode == kDown      ? lane + step
                       : kMode == kButterfly ? lane ^ step
                                             : first | (step & ~segment);
    const bool in_range = kMode == kUp ? wanted >= last : wanted <= last;
    const int source = in_range ? wanted : lane;
    const uint64_t members = warp[operands[5]][lane];
    if (!(members >> lane & members >> source & 1))
      throw Fault("a shuffle with a thread that it does not name");
    warp.registers[operands[0]][lane] = values[source];
    warp.registers[operands[1]][lane] = in_range;
  });
}

void define_flow() {
  table["bra"] = {Operation::kBranch};
  table["ret"] = {Operation::kExit};
  table["bar.sync"] = {Operation::kBarrier};
  table["shfl.sync.up.b32"] = {Operation::kShuffle, shuffle<kUp>};
  table["shfl.sync.down.b32"] = {Operation::kShuffle, shuffle<kDown>};
  table["shfl.sync.bfly.b32"] = {Operation::kShuffle, shuffle<kButterfly>};
  table["shfl.sync.idx.b32"] = {Operation::kShuffle, shuffle<kIndex>};
}

void define_all() {
  define_bits<uint16_t>(".b16");
  define_bits<uint32_t>(".b32");
  define_bits<uint64_t>(".b64");
  define_integer<uint16_t>(".u16");
  define_integer<uint32_t>(".u32");
  define_integer<uint64_t>(".u64");
  define_integer<int16_t>(".s16");
  define_integer<int32_t>(".s32");
  define_integer<int64_t>(".s64");
  define_float<float>(".f32");
  define_float<double>(".f64");
  define_transfers<uint8_t>({".u8", ".b8"});
  define_transfers<uint16_t>({".u16", ".b16"});
  define_transfers<uint32_t>({".u32", ".b32", ".f32"});
  define_transfers<uint64_t>({".u64", ".b64", ".s64", ".f64"});
  define_transfers<int8_t>({".s8"});
  define_transfers<int16_t>({".s16"});
  define_transfers<int32_t>({".s32"});
  define_conversions();
  define_moves();
  define_flow();
}

}  // namespace

const Operation* find_operation(const std::string& name) {
  if (table.empty()) define_all();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace ptx
