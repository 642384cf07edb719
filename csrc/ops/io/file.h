// An open file, and the blocking system calls on it. Each throws Failure.
#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace torchops::io {

enum class Direction { kRead, kWrite };

// The same under every name of a file.
struct FileId {
  uint64_t device;
  uint64_t inode;
  auto operator<=>(const FileId&) const = default;
};

// Changes when a file is written.
struct FileStamp {
  int64_t size;
  int64_t changed_seconds;
  int64_t changed_nanoseconds;
  bool operator==(const FileStamp&) const = default;
};

struct FileStatus {
  FileId id;
  FileStamp stamp;
};

// Empty if `path` cannot be examined.
std::optional<FileStatus> status_of(const std::string& path);

// One contiguous transfer. Only the first `needed` bytes must arrive: a direct read covers whole
// pages, and the file may end within the last.
struct Span {
  Direction direction;
  char* memory;
  int64_t offset;
  int64_t size;
  int64_t needed;
};

// Starts with buffered I/O. Every request opens a File of its own, so it may switch O_DIRECT on
// and off without disturbing another.
class File {
 public:
  // `flags` are open(2)'s. Failures are reported under `name`. If `path` leads through a descriptor
  // of the caller's, that one's rights and O_SYNC hold.
  File(const std::string& path, std::string name, int flags, int callers = -1);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  FileId id() const { return id_; }
  int64_t size_at_open() const { return size_at_open_; }
  std::optional<FileStamp> stamp() const;

  // Switches to direct I/O, where the file system offers it.
  void try_direct();
  bool direct() const { return direct_; }
  // Whether direct I/O can use this address.
  bool aligned(const char* memory) const {
    return reinterpret_cast<uintptr_t>(memory) % memory_alignment_ == 0;
  }

  // Fails with ENODATA if the file ends before `end`.
  void require_size(int64_t end) const;
  // Allocates a range that would lengthen the file. File systems run lengthening writes one by one.
  void grow(int64_t offset, int64_t size);
  // Moves the rest of `span`, of which `done` bytes have been moved already.
  void transfer(const Span& span, int64_t done = 0);
  // A network file system may report a failed write only here.
  void close();

 private:
  int open_again(int callers, const std::string& path, int flags);
  void leave_direct();
  std::optional<int64_t> regular_size() const;

  std::string name_;
  int descriptor_;
  FileId id_{};
  int64_t size_at_open_ = 0;
  bool regular_ = false;
  bool shares_flags_ = false;
  uintptr_t memory_alignment_;
  std::atomic<bool> direct_ = false;
};

}  // namespace torchops::io
