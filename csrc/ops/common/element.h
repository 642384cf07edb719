// One element, or one vector of them, from memory through a rule and back. Shared by all back ends,
// which supply the loads and stores:
//
//   struct Memory {
//     using Value = V;
//     static constexpr bool kMayEncode;  // whether it can meet encodings.h
//     Format format() const;
//     V load(Role) const;        // widened
//     void store(Role, V);       // narrowed to nearest, ties to even
//     V nearest(DType, V) const; // what a store and a load would give
//     V factor() const;          // see Note [Factored rules]
//     U draw() const;            // RandomBits::draw of the positions at hand
//     void store_high(Role, U);  // the high half, as a bfloat16
//     U load_extra() const;      // sign-extended, and scaled to 16 bits
//     void store_extra(U);       // as many bits as fit, from bit 15 down
//   };
//
// A back end decodes a block of codes to bfloat16 before this, and encodes it afterwards.
#pragma once

#include <type_traits>

#include "ops/common/encodings.h"
#include "ops/common/slots.h"

namespace torchops {

// Note [Stale masters]
// A parameter can be overwritten behind our back (p.data.copy_ bumps no version). After each step
// it equals its rounded master, so wherever it no longer does, the parameter is the newer value.
template <class Memory>
TORCHOPS_INLINE auto load_weight(const Memory& memory) {
  const auto weight = memory.load(kWeight);
  if constexpr (Memory::kMayEncode) {
    if (memory.format().has_extra_bits()) return with_extra_bits(weight, memory.load_extra());
  }
  if (!memory.format().has_master()) return weight;
  const auto param = memory.load(kCopy);
  return select(memory.nearest(memory.format().dtypes[kCopy], weight) == param, weight, param);
}

// Stores `value`, and replaces it by what was stored if the rule goes on to measure it.
template <class Rule, Role kRole, class Memory, class V>
TORCHOPS_INLINE void store_rounded(Memory& memory, V& value) {
  if constexpr (contains(Rule::kWrites, kRole)) {
    const DType dtype = memory.format().dtypes[kRole];
    if constexpr (Memory::kMayEncode) {
      using U = decltype(memory.draw());
      if (memory.format().is_code(kRole)) {
        if constexpr (has_fine_codes<Rule>(kRole)) {
          static_assert(Rule::kSums == 0, "the value is not known until its block is");
          memory.store_high(kRole, coarsen(value, memory.draw() & U(0xffffu)));
        } else {
          const U coarse = coarsen(value, memory.draw());
          memory.store_high(kRole, coarse);
          value = from_bits(coarse & U(kCoarseBits));
        }
        return;
      }
      if (kRole == kWeight && memory.format().has_extra_bits()) {
        const bool drops_a_byte = memory.format().codecs.weight == Codec::kExtra8Bits;
        const U bits = bits_to_split(value, drops_a_byte ? memory.draw() & U(0xffu) : U(0));
        memory.store_extra(bits);
        memory.store_high(kWeight, weight_of(bits));
        return;
      }
    }
    if constexpr (std::is_same_v<typename Rule::Real, float>) {
      if (memory.format().rounds_at_random(dtype)) {
        const auto bits = dither(memory.draw(), kRole);
        value = dtype == DType::kBFloat16 ? round_to_bfloat16(value, bits)
                                          : round_to_float16(value, bits);
      }
    }
    memory.store(kRole, value);
    if constexpr (Rule::kSums > 0) value = memory.nearest(dtype, value);
  }
}

// `terms` receives Rule::kSums values.
template <class Rule, class Memory>
TORCHOPS_INLINE void run_rule(const Rule& rule, Memory& memory, typename Memory::Value* terms) {
  using V = typename Memory::Value;
  Element<V> e{V(0), V(0), {V(0), V(0), V(0), V(0)}, V(1)};
  if constexpr (ReadsFactors<Rule>) e.factor = memory.factor();
  if constexpr (contains(Rule::kReads, kWeight)) e.weight = load_weight(memory);
  if constexpr (contains(Rule::kReads, kGrad)) e.grad = memory.load(kGrad);
  if constexpr (contains(Rule::kReads, kState0)) e.state[0] = memory.load(kState0);
  if constexpr (contains(Rule::kReads, kState1)) e.state[1] = memory.load(kState1);
  if constexpr (contains(Rule::kReads, kState2)) e.state[2] = memory.load(kState2);
  if constexpr (contains(Rule::kReads, kState3)) e.state[3] = memory.load(kState3);

  if constexpr (Rule::kWrites != 0) rule.update(e);

  store_rounded<Rule, kState0>(memory, e.state[0]);
  store_rounded<Rule, kState1>(memory, e.state[1]);
  store_rounded<Rule, kState2>(memory, e.state[2]);
  store_rounded<Rule, kState3>(memory, e.state[3]);
  store_rounded<Rule, kWeight>(memory, e.weight);
  if constexpr (contains(Rule::kWrites, kWeight)) {
    const DType dtype = memory.format().dtypes[kWeight];
    if (is_floating(memory.format().dtypes[kCopy])) {
      memory.store(kCopy, memory.nearest(dtype, e.weight));
    }
  }
  if constexpr (Rule::kSums > 0) rule.measure(e, terms);
}

// The operands that run_rule loads and stores for a format.
template <class Rule>
TORCHOPS_INLINE constexpr Roles loaded_roles(const Format& format) {
  const bool in_two = format.has_master() || format.has_extra_bits();
  return Rule::kReads | (contains(Rule::kReads, kWeight) && in_two ? kRoleSet<kCopy> : 0);
}

template <class Rule>
TORCHOPS_INLINE constexpr Roles stored_roles(const Format& format) {
  const bool copies = contains(Rule::kWrites, kWeight) && format.dtypes[kCopy] != DType::kNone;
  return Rule::kWrites | (copies ? kRoleSet<kCopy> : 0);
}

}  // namespace torchops
