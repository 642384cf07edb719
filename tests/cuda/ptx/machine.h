// A GPU that runs one warp at a time. It stops at anything whose result CUDA leaves undefined.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr int kWarpSize = 32;

using Lanes = uint32_t;                       // a bit for each thread of a warp
using Row = std::array<uint64_t, kWarpSize>;  // one register in each of them

template <class Visit>
void for_each_lane(Lanes lanes, Visit visit) {
  if (lanes == ~0u) {  // a loop that the compiler can vectorize
    for (int lane = 0; lane < kWarpSize; ++lane) visit(lane);
  } else {
    for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
  }
}

enum SpecialRegister { kThread, kBlock, kBlockSize, kGridSize, kLane, kArguments };

struct Warp;
struct Instruction;

struct Operation {
  enum Flow { kNext, kBranch, kExit, kBarrier, kShuffle } flow;
  void (*run)(Warp&, const Instruction&, Lanes);
};

// Null if the name is unknown.
const Operation* find_operation(const std::string& name);

// library.py writes these as rows of integers.
struct Instruction {
  const Operation* operation;
  int64_t offset;
  int64_t guard;  // -1 if there is none
  int64_t negated;
  int64_t operands[6];
};

struct Kernel {
  std::vector<Instruction> code;
  std::vector<Row> constants;
  size_t registers, argument_bytes, shared_bytes;
};

// Addresses that kernels may use.
class Ranges {
 public:
  void add(uint64_t begin, uint64_t bytes) { ranges_.emplace_back(begin, begin + bytes); }
  void merge();  // before holds()
  bool holds(uint64_t address, int bytes);

 private:
  std::vector<std::pair<uint64_t, uint64_t>> ranges_;
  std::pair<uint64_t, uint64_t> last_hit_;
};

// Two threads may touch a byte without a barrier in between only if both read it.
class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes) : bytes_(bytes, char(0xff)), uses_(bytes) {}

  char* reach(uint64_t address, int bytes, int thread, bool write);
  void pass_barrier();

 private:
  static constexpr int kNobody = -1, kSeveral = -2;

  struct Use {
    int reader = kNobody, writer = kNobody;
    bool is_set = false;
  };

  std::vector<char> bytes_;
  std::vector<Use> uses_;
};

enum class Space { kGlobal, kShared, kArguments, kGeneric };

struct Launch {
  const Kernel* kernel;
  std::vector<char> arguments;
  int64_t blocks;
  int threads;
  Ranges readable, writable;
  int64_t instructions = 0;  // that all its threads have run
  int64_t accesses = 0;

  void run_block(int64_t block, bool backwards);
};

struct Warp {
  Launch& launch;
  SharedMemory& shared;
  Row* registers;
  Lanes alive = ~0u, at_barrier = 0;
  std::array<uint32_t, kWarpSize> next{};  // each thread's instruction

  const Row& operator[](int64_t operand) const {
    return operand < 0 ? launch.kernel->constants[~operand] : registers[operand];
  }

  char* reach(Space space, uint64_t address, int bytes, int lane, bool write);

  // Until every thread has ended or is at a barrier.
  void run();
};

}  // namespace ptx
