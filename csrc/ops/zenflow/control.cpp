#include "ops/zenflow/control.h"

#include <pthread.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <new>
#include <stdexcept>
#include <utility>

#include "ops/common/view.h"

namespace torchops::zenflow {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uint64_t kMagic = 0x7a656e666c6f7702;  // "zenflow", and the layout's version
constexpr int64_t kMaxQueued = 1024;
constexpr int64_t kRingEntries = 8 * kMaxGroups;  // a command takes one for each group

enum class Phase : int32_t { kNoWorker, kServing, kExited, kFailed };

static_assert(std::is_trivially_copyable_v<StepInputs>);
static_assert(std::atomic<Process>::is_always_lock_free, "a lock would be private to one process");

// Takes one count, sleeping for at most `limit` or until a signal.
bool take(sem_t& semaphore, Seconds limit) {
  if (sem_trywait(&semaphore) == 0) return true;
  if (limit <= Seconds::zero()) return false;
  // The wall clock, because sem_clockwait is newer than the glibc that torch supports.
  using namespace std::chrono;
  const auto end = system_clock::now().time_since_epoch() + duration_cast<nanoseconds>(limit);
  const timespec deadline{duration_cast<seconds>(end).count(), nanoseconds(end % 1s).count()};
  return sem_timedwait(&semaphore, &deadline) == 0;
}

// A holder that dies leaves nothing half done: a command counts only once it is written.
struct SharedMutex {
  pthread_mutex_t raw;

  SharedMutex() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&raw, &attributes);
    pthread_mutexattr_destroy(&attributes);
  }
  void lock() {
    if (pthread_mutex_lock(&raw) == EOWNERDEAD) pthread_mutex_consistent(&raw);
  }
  void unlock() { pthread_mutex_unlock(&raw); }
};

[[noreturn]] void refuse_address(const char* op, uintptr_t address, const std::string& expected) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%zx", static_cast<size_t>(address));
  refuse(op, {"address"}, expected, text);
}

// Turns the commonest mistake, the address of a tensor that has been freed, into an error.
void* mapped(const char* op, uintptr_t address) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t offset = address % page;
  if (address % alignof(uint64_t) != 0 ||
      msync(reinterpret_cast<void*>(address - offset), offset + Control::size(), MS_ASYNC) != 0) {
    refuse_address(op, address, std::to_string(Control::size()) + " bytes of aligned memory");
  }
  return reinterpret_cast<void*>(address);
}

}  // namespace

struct Control::Block {
  struct Header {
    uint64_t magic = 0;
    int64_t groups, capacity;
    Process trainer;
    std::atomic<Process> worker;
    std::atomic<Phase> phase{Phase::kNoWorker};
    sem_t room, ready, done;
    SharedMutex mutex;  // orders submits, the exit request and changes of phase
    bool exit_requested = false;
    std::atomic<uint64_t> submitted{0}, collected{0};
    std::atomic<bool> updating{false};
    char failure[1024] = {};  // written before the phase says so
  } header;
  uint8_t slots[kMaxQueued];
  StepInputs ring[kRingEntries];
};

size_t Control::size() { return sizeof(Block); }

void Control::initialize(const char* op, uintptr_t address, int64_t groups) {
  if (groups < 1 || groups > kMaxGroups) {
    refuse(op, {"n_groups"}, "1 to " + std::to_string(kMaxGroups), std::to_string(groups));
  }
  const Process trainer = Process::current();
  auto& header = *new (mapped(op, address))
                     Block::Header{.groups = groups,
                                   .capacity = std::min(kMaxQueued, kRingEntries / groups),
                                   .trainer = trainer};
  sem_init(&header.room, /*pshared=*/1, header.capacity);
  sem_init(&header.ready, /*pshared=*/1, 0);
  sem_init(&header.done, /*pshared=*/1, 0);
  header.magic = kMagic;
}

Control::Control(const char* op, uintptr_t address)
    : op_(op), block_(static_cast<Block*>(mapped(op, address))) {
  if (block_->header.magic != kMagic) {
    refuse_address(op, address, "a block that zenflow_adam_ctrl_init has set up");
  }
}

int64_t Control::group_count() const { return block_->header.groups; }
uint64_t Control::submitted() const { return block_->header.submitted; }
uint64_t Control::collected() const { return block_->header.collected; }
bool Control::is_between_updates() const { return !block_->header.updating; }

void Control::stop(const std::string& reason) const {
  throw std::runtime_error(op_ + (": " + reason));
}

std::string Control::fault(bool look_for_process) const {
  const auto& header = block_->header;
  const Process worker = header.worker;
  // In this order: a worker records its failure or exit before it dies.
  const bool died = look_for_process && worker && worker.has_died();
  const Phase phase = header.phase;
  if (phase == Phase::kFailed) return std::string("the worker failed: ") + header.failure;
  if (!died || phase == Phase::kExited) return "";
  return "the worker (process " + std::to_string(worker.id()) + ") has died" +
         (header.updating ? ", and has left an update half done" : "");
}

void Control::wait_for_room(const Interrupt& interrupt) {
  auto& header = block_->header;
  for (bool waited = false;; waited = true) {
    if (waited) interrupt();
    if (const std::string reason = fault(waited); !reason.empty()) stop(reason);
    const bool has_worker = static_cast<bool>(header.worker.load());
    if (take(header.room, has_worker ? kPollInterval : Seconds::zero())) return;
    if (!has_worker) {
      stop(std::to_string(header.capacity) + " updates are queued, and no worker has started");
    }
  }
}

void Control::submit(const Command& command, const Interrupt& interrupt) {
  auto& header = block_->header;
  checked(op_, {"slot"}, static_cast<double>(command.slot), kSwitch);
  if (std::ssize(command.groups) != header.groups) {
    refuse(op_, {"groups"}, std::to_string(header.groups), std::to_string(command.groups.size()));
  }
  wait_for_room(interrupt);
  const std::lock_guard lock(header.mutex);
  if (header.exit_requested) {
    sem_post(&header.room);
    stop("the worker has been told to exit");
  }
  const uint64_t place = header.submitted % header.capacity;
  block_->slots[place] = static_cast<uint8_t>(command.slot);
  std::ranges::copy(command.groups, block_->ring + place * header.groups);
  ++header.submitted;
  sem_post(&header.ready);
}

bool Control::wait(double timeout_s, const Interrupt& interrupt) {
  auto& header = block_->header;
  const Seconds timeout(checked(op_, {"timeout_s"}, timeout_s, kBound));
  const auto start = Clock::now();
  const auto left = [&] { return timeout - Seconds(Clock::now() - start); };
  while (!take(header.done, std::min<Seconds>(left(), kPollInterval))) {
    interrupt();
    const std::string reason = fault(true);
    const bool exited = header.phase == Phase::kExited;
    // What it finished just before it ended still counts.
    if (take(header.done, Seconds::zero())) break;
    if (!reason.empty()) stop(reason);
    if (exited || left() <= Seconds::zero()) return false;
  }
  ++header.collected;
  return true;
}

void Control::request_exit() {
  auto& header = block_->header;
  const std::lock_guard lock(header.mutex);
  if (!std::exchange(header.exit_requested, true)) sem_post(&header.ready);
}

void Control::announce(Process worker) {
  auto& header = block_->header;
  const std::lock_guard lock(header.mutex);
  if (header.phase == Phase::kNoWorker) header.worker = worker;
}

void Control::attach() {
  auto& header = block_->header;
  const Process self = Process::current();
  const std::lock_guard lock(header.mutex);
  if (header.phase != Phase::kNoWorker) {
    stop("this control block already has, or has had, a worker");
  }
  header.worker = self;
  header.phase = Phase::kServing;
}

bool Control::next(Command& command, const Interrupt& interrupt) {
  auto& header = block_->header;
  do {
    // By the clock, so that a long queue does not keep an orphan at work.
    if (const auto now = Clock::now(); now >= next_poll_) {
      next_poll_ = now + kPollInterval;
      interrupt();
      if (header.trainer.has_died()) {
        fail("its trainer has died");
        return false;
      }
    }
  } while (!take(header.ready, kPollInterval));

  if (taken_ == header.submitted) {  // the count that no command goes with
    const std::lock_guard lock(header.mutex);
    if (header.phase == Phase::kServing) header.phase = Phase::kExited;
    return false;
  }
  header.updating = true;
  const uint64_t place = taken_++ % header.capacity;
  command.slot = block_->slots[place];
  const StepInputs* first = block_->ring + place * header.groups;
  command.groups.assign(first, first + header.groups);
  sem_post(&header.room);
  return true;
}

void Control::complete() {
  block_->header.updating = false;
  sem_post(&block_->header.done);
}

void Control::fail(const std::string& reason) {
  auto& header = block_->header;
  const std::lock_guard lock(header.mutex);
  if (header.phase == Phase::kFailed) return;
  size_t length = std::min(reason.size(), sizeof header.failure - 1);
  while (length > 0 && (reason[length] & 0xc0) == 0x80) --length;  // not inside a UTF-8 character
  std::memcpy(header.failure, reason.data(), length);
  header.phase = Phase::kFailed;
}

}  // namespace torchops::zenflow
