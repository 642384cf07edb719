// Note [Fetching ahead]
// The objects behind a tensor lie anywhere on the heap, and with thousands of tensors a step spends
// most of its time waiting for them one by one. So loops ask for those of a later tensor first. Any
// address may be asked for: a wrong guess at an object's layout costs time, and nothing else.
#pragma once

#include <cstdint>
#include <cstring>

namespace torchops {

inline constexpr int kCacheLine = 64;

inline void prefetch(const void* object, int lines = 1) {
  for (int line = 0; line < lines; ++line) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(object) + line * kCacheLine));
  }
}

// Of the object that a tensor's first word points to, which has its sizes, dtype and device.
inline void prefetch_metadata(const void* tensor) {
  const void* metadata;
  std::memcpy(&metadata, tensor, sizeof metadata);
  prefetch(metadata, 4);
}

}  // namespace torchops
