// Moves the bytes of one vector between memory and registers, as widely as its address allows.
#pragma once

#include <type_traits>

#include "ops/cuda/lanes.h"

namespace torchops::cuda {

// What one instruction moves. The address must be a multiple of its size.
template <int kBytes>
struct alignas(kBytes) Access {
  static constexpr int kWords = (kBytes + 3) / 4;

  std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>
      words[kWords];

  TORCHOPS_INLINE static void read(char* address, uint32_t* into) {
    const Access access = at(address);
    TORCHOPS_UNROLL
    for (int i = 0; i < kWords; ++i) into[i] = access.words[i];
  }

  TORCHOPS_INLINE static void write(char* address, const uint32_t* from) {
    Access access;
    TORCHOPS_UNROLL
    for (int i = 0; i < kWords; ++i) access.words[i] = from[i];
    at(address) = access;
  }

 private:
  TORCHOPS_INLINE static Access& at(char* address) {
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(address));  // the compiler cannot tell: it came out of a table
#endif
    return *reinterpret_cast<Access*>(address);
  }
};

// One byte of each lane, in one access.
template <int kLanes>
TORCHOPS_INLINE void write_low_bytes(char* address, const Lanes<uint32_t, kLanes>& values) {
  uint32_t words[Access<kLanes>::kWords] = {};
  TORCHOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) words[i / 4] |= (values.lanes[i] & 0xff) << 8 * (i % 4);
  Access<kLanes>::write(address, words);
}

// Room for a vector of 16 bytes that starts in the middle of a word.
inline constexpr int kRawWords = 5;

// Note [Unaligned vectors]
// Views into flat buffers start at any element. A thread still owns the same elements, so no
// address changes the order of a sum, and each operand that is aligned keeps its one wide access.
// The others move in words, and 16-bit ones that start within a word have half a word at each end.
// No byte outside the vector is touched.
template <int kItemBytes, int kLanes, bool kIsAligned>
struct LaneBytes {
  static constexpr int kBytes = kItemBytes * kLanes;
  static constexpr int kWords = Access<kBytes>::kWords;

  // `first` is the address of any vector of the operand: all are aligned alike.
  TORCHOPS_INLINE explicit LaneBytes(const char* first)
      : misalignment_(kIsAligned ? 0 : reinterpret_cast<uintptr_t>(first) % kBytes) {}

  // Only starts loads. Anything that looked at their bits would wait for them.
  TORCHOPS_INLINE void read(char* address, uint32_t* raw) const {
    for_each_access(
        [&]<int kSize>(int byte, int word) { Access<kSize>::read(address + byte, raw + word); });
  }

  // Word i of the vector, from what read() has left.
  TORCHOPS_INLINE uint32_t word(const uint32_t* raw, int i) const {
    if (!splits_words()) return raw[i];
    return (i == 0 ? raw[0] : raw[i] >> 16) | raw[i + 1] << 16;
  }

  TORCHOPS_INLINE void write(char* address, const uint32_t* words) const {
    uint32_t raw[kRawWords] = {words[0]};
    TORCHOPS_UNROLL
    for (int i = 1; i <= kWords; ++i) {
      const uint32_t next = i < kWords ? words[i] : 0;
      raw[i] = splits_words() ? words[i - 1] >> 16 | next << 16 : next;
    }
    for_each_access(
        [&]<int kSize>(int byte, int word) { Access<kSize>::write(address + byte, raw + word); });
  }

 private:
  TORCHOPS_INLINE bool splits_words() const { return kItemBytes == 2 && misalignment_ % 4 != 0; }

  // Calls move<size>(first byte, first raw word).
  template <class Move>
  TORCHOPS_INLINE void for_each_access(const Move& move) const {
    constexpr int kPiece = kItemBytes < 4 ? 4 : kItemBytes;
    if (misalignment_ == 0) {
      move.template operator()<kBytes>(0, 0);
    } else if (splits_words()) {
      move.template operator()<2>(0, 0);
      TORCHOPS_UNROLL
      for (int i = 1; i < kWords; ++i) move.template operator()<4>(4 * i - 2, i);
      move.template operator()<2>(kBytes - 2, kWords);
    } else {
      TORCHOPS_UNROLL
      for (int byte = 0; byte < kBytes; byte += kPiece) {
        move.template operator()<kPiece>(byte, byte / 4);
      }
    }
  }

  uint32_t misalignment_;
};

}  // namespace torchops::cuda
