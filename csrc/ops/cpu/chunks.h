// Cuts a workload into chunks and deals them to threads. The cuts depend on the sizes alone, so
// sums that are kept for each chunk and added in order do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "ops/common/slots.h"
#include "ops/cpu/threads.h"

namespace torchops::cpu {

// With all its operands a chunk fits a core's L2 cache.
inline constexpr int64_t kChunk = 32768;

struct Chunk {
  size_t slot;
  int64_t begin, count;
  double sums[2] = {};
};

inline std::vector<Chunk> cut_into_chunks(const Workload& workload) {
  std::vector<Chunk> chunks;
  chunks.reserve(workload.slots.size());
  for (size_t slot = 0; slot < workload.slots.size(); ++slot) {
    const int64_t numel = workload.slots[slot].numel;
    for (int64_t begin = 0; begin < numel; begin += kChunk) {
      chunks.push_back({slot, begin, std::min(kChunk, numel - begin)});
    }
  }
  return chunks;
}

// One parallel region. Threads claim runs of chunks that get shorter towards the end: long runs
// keep memory streaming, and short ones even out a thread that was held up. Each thread has
// its own copy of `work`.
template <class Work>
void for_each_chunk(Threads& threads, std::span<Chunk> chunks, Work work) {
  constexpr int64_t kElementsPerWorker = 16384;  // below this, waking a thread costs more
  int64_t elements = 0;
  for (const Chunk& chunk : chunks) elements += chunk.count;
  const int64_t workers = std::min<int64_t>(
      {threads.count(), elements / kElementsPerWorker, static_cast<int64_t>(chunks.size())});
  if (workers <= 1) {
    for (Chunk& chunk : chunks) work(chunk);
    return;
  }
  std::atomic<size_t> next{0};
  threads.run(static_cast<int>(workers), [&] {
    Work own = work;
    for (size_t first = next.load(); first < chunks.size(); first = next.load()) {
      const size_t claim = std::max<size_t>(1, (chunks.size() - first) / (4 * workers));
      if (!next.compare_exchange_weak(first, first + claim)) continue;
      for (Chunk& chunk : chunks.subspan(first, claim)) own(chunk);
    }
  });
}

}  // namespace torchops::cpu
