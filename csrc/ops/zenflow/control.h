// Note [Control block]
// A trainer and its worker share one block of memory, mapped at different addresses. It holds a
// ring of commands and three process-shared semaphores, whose posts also publish the tensors:
//
//   room   one count for each free place in the ring   worker -> trainer
//   ready  one for each command, then one to exit      trainer -> worker
//   done   one for each finished command               worker -> trainer
//
// Nothing else is ever posted, so the counts are exact. A process that is killed posts nothing, so
// no sleep lasts longer than kPollInterval; between sleeps each side looks for a failure, a dead
// peer and a signal.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ops/common/step_inputs.h"
#include "ops/zenflow/process.h"

namespace torchops::zenflow {

inline constexpr int64_t kMaxGroups = 1024;
inline constexpr std::chrono::milliseconds kPollInterval{50};

// Called between sleeps. It throws to end the wait.
using Interrupt = std::function<void()>;

struct Command {
  int64_t slot = 0;
  std::vector<StepInputs> groups;  // numbers only: no address means the same on both sides
};

// One call's access to a block. `op` names that call in errors.
class Control {
 public:
  static size_t size();

  // Makes the calling process the block's trainer.
  static void initialize(const char* op, uintptr_t address, int64_t groups);

  // Throws unless the address is that of an initialized block.
  Control(const char* op, uintptr_t address);

  const char* op() const { return op_; }
  int64_t group_count() const;

  // The trainer's side. Each throws std::runtime_error instead of waiting on a worker that has
  // failed or died.

  // Waits only while the ring is full.
  void submit(const Command& command, const Interrupt& interrupt);
  // Collects one completion, or returns false when the time is up.
  bool wait(double timeout_s, const Interrupt& interrupt);
  // The worker exits after the commands submitted so far.
  void request_exit();
  uint64_t submitted() const;
  uint64_t collected() const;
  // Of a worker that has stopped: whether its tensors are whole.
  bool is_between_updates() const;

  // The worker's side.

  // Names the process that is to attach, so that its death is noticed even before.
  void announce(Process worker);
  // Throws if the block has had a worker.
  void attach();
  // Fetches the next command. False when told to exit, or when the trainer has died.
  bool next(Command& command, const Interrupt& interrupt);
  void complete();
  // Keeps the first reason given.
  void fail(const std::string& reason);

 private:
  struct Block;

  [[noreturn]] void stop(const std::string& reason) const;
  // Why the worker will complete nothing more, or "". Looking for its process costs microseconds.
  std::string fault(bool look_for_process) const;
  void wait_for_room(const Interrupt& interrupt);

  const char* op_;
  Block* block_;
  uint64_t taken_ = 0;
  std::chrono::steady_clock::time_point next_poll_;
};

}  // namespace torchops::zenflow
