// The toy device's memory, which counts its peak, and the host's pinned memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/llvmMathExtras.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "memory.h"

namespace toy {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDevices = 2;

// As with CUDA, each thread starts on the first device.
inline thread_local c10::DeviceIndex current_device = 0;

// A real device spends memory on a context once a thread has chosen it or allocated on it.
inline std::atomic<bool> has_context[kDevices];

inline c10::DeviceIndex index_of(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "there is no device toy:", int{index});
  return index < 0 ? current_device : index;
}

// The blocks that an allocator has out.
class Ledger {
 public:
  void* allocate(size_t size) {
    if (size == 0) return nullptr;
    const std::scoped_lock lock(mutex_);
    void* memory = c10::alloc_cpu(size);
    sizes_[memory] = size;
    bytes_.increase(size);
    return memory;
  }

  void free(void* memory) {
    const std::scoped_lock lock(mutex_);
    bytes_.decrease(sizes_.extract(memory).mapped());
    c10::free_cpu(memory);
  }

  bool holds(const void* address) {
    const std::scoped_lock lock(mutex_);
    auto block = sizes_.upper_bound(address);
    if (block == sizes_.begin()) return false;
    --block;
    return address < static_cast<const char*>(block->first) + block->second;
  }

  c10::CachingAllocator::Stat bytes() {
    const std::scoped_lock lock(mutex_);
    return bytes_;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    bytes_.reset_peak();
  }

 private:
  std::mutex mutex_;
  std::map<const void*, size_t> sizes_;
  c10::CachingAllocator::Stat bytes_;
};

// Never destroyed, as tensors may outlast any static.
inline Ledger* const device_ledgers = new Ledger[kDevices];
inline Ledger& pinned_ledger = *new Ledger;

// It answers torch.accelerator.max_memory_allocated() and its relatives.
struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    has_context[current_device] = true;
    void* memory = device_ledgers[current_device].allocate(size);
    const auto free = [](void* p) { device_ledgers[device_ledgers[1].holds(p)].free(p); };
    return {device_address(memory), memory, free, {kType, current_device}};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(memory_at(to), memory_at(from), size);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = device_ledgers[index_of(index)].bytes();
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    device_ledgers[index_of(index)].reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
};

// Like torch's own, it rounds each block up to a power of two.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size = c10::llvm::PowerOf2Ceil(size);
    void* memory = pinned_ledger.allocate(size);
    if (size) std::memset(memory, 0xff, size);  // pinning takes every page at once
    return {memory, memory, [](void* p) { pinned_ledger.free(p); }, c10::DeviceType::CPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace toy
