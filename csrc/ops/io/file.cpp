#include "ops/io/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "ops/io/failure.h"
#include "ops/io/host_buffer.h"

namespace torchops::io {
namespace {

FileStatus summarize(const struct stat& status) {
  return {{status.st_dev, status.st_ino},
          {status.st_size, status.st_ctim.tv_sec, status.st_ctim.tv_nsec}};
}

// What the kernel asks of an address in direct I/O. A page is enough for every device.
uintptr_t memory_alignment_of([[maybe_unused]] int descriptor) {
#ifdef STATX_DIOALIGN
  constexpr uintptr_t kSector = 512;
  struct statx status;
  if (statx(descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0) {
    return std::max<uintptr_t>(status.stx_dio_mem_align, kSector);
  }
#endif
  return page_size();
}

int open_path(const std::string& path, int flags) {
  const auto attempt = [&](int more) {
    return TEMP_FAILURE_RETRY(open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY | more, 0600));
  };
  // Without O_NONBLOCK, opening a FIFO would wait for its other end. With it, a lease is refused,
  // though its holder has only to be waited for, and no longer than the kernel's lease-break-time.
  const int descriptor = attempt(O_NONBLOCK);
  return descriptor < 0 && errno == EWOULDBLOCK ? attempt(0) : descriptor;
}

}  // namespace

std::optional<FileStatus> status_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return summarize(status);
}

// Opening the file anew leaves the caller's flags alone, which a duplicate would share. It is not
// possible once the permission has gone, and it would break the caller's own lease.
int File::open_again(int callers, const std::string& path, int flags) {
  const int status = fcntl(callers, F_GETFL);
  if (status < 0) return -1;
  const bool appends = (status & O_APPEND) != 0;  // a duplicate would ignore our offsets
  if (appends || fcntl(callers, F_GETLEASE) != F_WRLCK) {
    const int descriptor = open_path(path, flags | (status & (O_SYNC | O_DSYNC)));
    if (descriptor >= 0 || errno != EACCES || appends) return descriptor;
  }
  shares_flags_ = true;
  return fcntl(callers, F_DUPFD_CLOEXEC, 0);
}

File::File(const std::string& path, std::string name, int flags, int callers)
    : name_(std::move(name)), memory_alignment_(page_size()) {
  descriptor_ = callers < 0 ? open_path(path, flags) : open_again(callers, path, flags);
  struct stat status;
  int error = descriptor_ < 0 || fstat(descriptor_, &status) != 0 ? errno : 0;
  if (error == 0 && S_ISDIR(status.st_mode)) error = EISDIR;
  if (error == 0 && S_ISFIFO(status.st_mode)) error = ESPIPE;
  if (error != 0) {
    if (descriptor_ >= 0) ::close(descriptor_);
    throw Failure(error, name_);
  }
  id_ = summarize(status).id;
  size_at_open_ = status.st_size;
  regular_ = S_ISREG(status.st_mode);
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::optional<FileStamp> File::stamp() const {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) return std::nullopt;
  return summarize(status).stamp;
}

std::optional<int64_t> File::regular_size() const {
  const auto now = regular_ ? stamp() : std::nullopt;
  return now ? std::optional(now->size) : std::nullopt;
}

void File::try_direct() {
  if (shares_flags_) return;
  // tmpfs may accept the flag, but it copies all the same, so bouncing would copy twice.
  struct statfs system;
  if (regular_ && fstatfs(descriptor_, &system) == 0 && system.f_type == TMPFS_MAGIC) return;
  if (fcntl(descriptor_, F_SETFL, O_DIRECT) != 0) return;
  memory_alignment_ = memory_alignment_of(descriptor_);
  direct_ = true;
}

void File::leave_direct() {
  if (fcntl(descriptor_, F_SETFL, 0) != 0) {
    const int error = errno;
    throw Failure(error, name_);
  }
  direct_ = false;
}

void File::require_size(int64_t end) const {
  if (const auto size = regular_size(); size && *size < end) {
    throw Failure(ENODATA, name_,
                  "expected a file of at least " + std::to_string(end) + " bytes, got " +
                      std::to_string(*size));
  }
}

void File::grow(int64_t offset, int64_t size) {
  if (const auto now = regular_size(); !now || *now >= offset + size) return;
  if (TEMP_FAILURE_RETRY(fallocate(descriptor_, 0, offset, size)) == 0) return;
  // Any other error only says that this file system cannot allocate ahead.
  if (const int error = errno; error == ENOSPC || error == EDQUOT || error == EFBIG) {
    throw Failure(error, name_);
  }
}

void File::transfer(const Span& span, int64_t done) {
  const bool reading = span.direction == Direction::kRead;
  while (done < span.needed) {
    if (direct_ && done % page_size() != 0) leave_direct();
    const bool was_direct = direct_;
    char* memory = span.memory + done;
    const int64_t size = span.size - done, offset = span.offset + done;
    const ssize_t moved = reading ? pread(descriptor_, memory, size, offset)
                                  : pwrite(descriptor_, memory, size, offset);
    const int error = errno;
    if (moved > 0) {
      done += moved;
    } else if (moved == 0) {
      throw Failure(reading ? ENODATA : EIO, name_, "stopped at byte " + std::to_string(offset));
    } else if (was_direct && (error == EINVAL || error == EFAULT)) {
      // Some file systems take the flag and refuse the transfer, and some memory cannot be pinned.
      leave_direct();
    } else if (error != EINTR) {
      throw Failure(error, name_);
    }
  }
}

void File::close() {
  const int error = ::close(std::exchange(descriptor_, -1)) == 0 ? 0 : errno;
  if (error != 0 && error != EINTR) throw Failure(error, name_);
}

}  // namespace torchops::io
