#include "machine.h"

#include <algorithm>

namespace ptx {

void Ranges::merge() {
  std::ranges::sort(ranges_);
  decltype(ranges_) merged;
  for (const auto& [begin, end] : ranges_) {
    if (merged.empty() || begin > merged.back().second) merged.emplace_back(begin, end);
    merged.back().second = std::max(merged.back().second, end);
  }
  ranges_ = std::move(merged);
}

bool Ranges::holds(uint64_t address, int bytes) {
  if (address < last_hit_.first || address >= last_hit_.second) {
    const auto next = std::ranges::upper_bound(ranges_, std::pair(address, UINT64_MAX));
    if (next == ranges_.begin()) return false;
    last_hit_ = next[-1];
  }
  return address <= last_hit_.second - bytes;
}

char* SharedMemory::reach(uint64_t address, int bytes, int thread, bool write) {
  if (address + bytes > bytes_.size()) throw Fault("illegal address in shared memory");
  for (size_t at = address; at < address + bytes; ++at) {
    Use& use = uses_[at];
    const auto is_another = [&](int user) { return user != kNobody && user != thread; };
    if (is_another(use.writer) || (write && is_another(use.reader))) {
      throw Fault("a race in shared memory: is a barrier missing?");
    }
    if (write) {
      use = {kNobody, thread, true};
    } else if (use.is_set) {
      use.reader = is_another(use.reader) ? kSeveral : thread;
    } else {
      throw Fault("shared memory is read before it is written: is a barrier missing?");
    }
  }
  return &bytes_[address];
}

void SharedMemory::pass_barrier() {
  for (Use& use : uses_) use.reader = use.writer = kNobody;
}

char* Warp::reach(Space space, uint64_t address, int bytes, int lane, bool write) {
  if (address & (bytes - 1)) throw Fault("misaligned address");
  if (space == Space::kShared) {
    return shared.reach(static_cast<uint32_t>(address), bytes, registers[kThread][lane], write);
  }
  const uint64_t into_arguments = address - registers[kArguments][lane];
  const bool legal = into_arguments <= launch.arguments.size() - bytes
                         ? space != Space::kGlobal && !write
                         : space != Space::kArguments &&
                               (write ? launch.writable : launch.readable).holds(address, bytes);
  if (!legal) throw Fault(write ? "illegal address in a store" : "illegal address in a load");
  launch.accesses += into_arguments >= launch.arguments.size();
  return reinterpret_cast<char*>(address);
}

// The threads that are furthest behind go first, so those that part at a branch soon meet again.
void Warp::run() {
  const std::vector<Instruction>& code = launch.kernel->code;
  Lanes at_shuffle = 0;
  while (const Lanes ready = alive & ~at_barrier & ~at_shuffle) {
    uint32_t at = UINT32_MAX, others_at = UINT32_MAX;
    Lanes lanes = 0;
    for_each_lane(ready, [&](int lane) { at = std::min(at, next[lane]); });
    for_each_lane(alive & ~at_barrier, [&](int lane) {
      if (next[lane] == at) lanes |= 1u << lane;
      if (next[lane] > at) others_at = std::min(others_at, next[lane]);
    });
    at_shuffle &= ~lanes;

    // They go on together until they part, wait, or reach others.
    Lanes taken = 0;
    const Instruction* instruction;
    for (;; ++at) {
      instruction = &code.at(at);
      taken = lanes;
      launch.instructions += std::popcount(lanes);
      if (instruction->guard >= 0) {
        const Row& guard = registers[instruction->guard];
        for_each_lane(lanes, [&](int lane) {
          taken ^= Lanes(guard[lane] == uint64_t(instruction->negated)) << lane;
        });
      }
      if (taken && instruction->operation->flow != Operation::kNext) break;
      if (taken) instruction->operation->run(*this, *instruction, taken);
      if (at + 1 == others_at) break;
    }
    for_each_lane(lanes, [&](int lane) { next[lane] = at + 1; });
    if (!taken) continue;
    switch (instruction->operation->flow) {
      case Operation::kBranch:
        for_each_lane(taken, [&](int lane) { next[lane] = instruction->offset; });
        break;
      case Operation::kExit:
        alive &= ~taken;
        break;
      case Operation::kBarrier:
        at_barrier |= taken;
        break;
      case Operation::kShuffle: {
        Lanes members = 0;
        for_each_lane(taken, [&](int lane) { members |= (*this)[instruction->operands[5]][lane]; });
        if (members & ~taken) {
          at_shuffle |= taken;
          for_each_lane(taken, [&](int lane) { next[lane] = at; });
        } else {
          instruction->operation->run(*this, *instruction, taken);
        }
        break;
      }
      case Operation::kNext:
        break;
    }
  }
  if (at_shuffle) throw Fault("a thread that a shuffle names never comes to it");
}

void Launch::run_block(int64_t block, bool backwards) {
  static std::vector<Row> registers;
  const int count = threads / kWarpSize;
  registers.resize(std::max(registers.size(), count * kernel->registers));
  SharedMemory shared(kernel->shared_bytes);
  std::vector<Warp> warps;
  for (int i = 0; i < count; ++i) {
    Row* own = &registers[i * kernel->registers];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      own[kLane][lane] = lane;
      own[kThread][lane] = (backwards ? count - 1 - i : i) * kWarpSize + lane;
    }
    own[kBlock].fill(block);
    own[kBlockSize].fill(threads);
    own[kGridSize].fill(blocks);
    own[kArguments].fill(reinterpret_cast<uint64_t>(arguments.data()));
    warps.push_back({*this, shared, own});
  }
  for (;; shared.pass_barrier()) {
    for (Warp& warp : warps) warp.run();
    if (std::ranges::none_of(warps, &Warp::alive)) return;
    const uint32_t place = warps[0].next[0];
    for (Warp& warp : warps) {
      if (warp.at_barrier != ~0u || std::ranges::count(warp.next, place) != kWarpSize) {
        throw Fault("the threads of a block do not all come to one barrier");
      }
      warp.at_barrier = 0;
    }
  }
}

}  // namespace ptx
