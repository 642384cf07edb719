// One read or write, and how it is cut into pieces.
//
// Note [Unaligned requests]
// Direct I/O moves whole pages of the file. A read rounds outwards into a bounce buffer. A write
// cannot: it would have to rewrite bytes that another process may be writing. So the partial pages
// at its two ends go through the page cache, and only the pages between them go direct.
#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "ops/io/failure.h"
#include "ops/io/file.h"
#include "ops/io/process.h"

namespace torchops::io {

struct Range {
  int64_t begin;
  int64_t end;
  int64_t size() const { return end - begin; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  bool overlaps(Range other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

// The bytes [offset, offset + size). Throws std::invalid_argument if no file can hold them.
Range checked_range(int64_t offset, int64_t size);

// What the caller asks for.
struct Transfer {
  Direction direction;
  std::string path;
  Range range;
  char* memory;
  // Read the file again afterwards, and compare it with the memory.
  bool validate = false;
  // Somebody is waiting: go ahead of requests that this one need not follow.
  bool urgent = false;
  // What failures call the file, if not `path`.
  std::string name;
  // The caller's, if `path` leads through one. It need only stay open until submit returns.
  int descriptor = -1;
  // Released when the request ends.
  std::shared_ptr<void> owner;
};

enum class Route {
  kStart,     // moves nothing itself: see Request::start
  kBuffered,  // through the page cache
  kInPlace,   // direct, with the caller's memory
  kBounced,   // whole pages, with a worker's memory
};

struct Piece {
  Route route;
  Range range;
};

// The Backlog's mutex guards the stage, the remaining range and the failure until the request ends.
class Request {
 public:
  // Opens the file, and throws Failure if it cannot.
  explicit Request(Transfer transfer);

  // For any thread.
  Direction direction() const { return transfer_.direction; }
  Range range() const { return transfer_.range; }
  bool urgent() const { return transfer_.urgent; }
  bool overlaps(const Request& other) const;
  bool ended() const;
  // Blocks until the request has ended and no longer uses its memory.
  const std::optional<Failure>& wait() const;
  const Birthplace& birthplace() const { return birthplace_; }
  File& file() { return file_; }
  const File& file() const { return file_; }

  // For the Backlog, under its mutex.
  bool started() const { return stage_ != Stage::kNew; }
  bool has_pieces() const { return !failure_ && (!started() || remaining_.size() > 0); }
  Piece next_piece(int64_t block_size, int64_t bounce_size) const;
  void hand_out(const Piece& piece);
  // Returns true if no piece is out any more. Another stage may then have pieces.
  bool take_back(std::optional<Failure> failure);

  // For the worker that holds the piece. They throw Failure.
  void start();
  // What to move for `piece`. A bounced write is copied into `bounce` here.
  Span load(const Piece& piece, char* bounce) const;
  // Follows the transfer of a bounced piece.
  void unload(const Piece& piece, const char* bounce) const;

  // For the worker that brought back the last piece.
  void release();
  void announce_end() { end_.set_value(); }

 private:
  enum class Stage { kNew, kStarting, kMoving, kComparing };

  bool writing() const { return direction() == Direction::kWrite && stage_ != Stage::kComparing; }
  char* memory_at(int64_t offset) const { return transfer_.memory + (offset - range().begin); }
  // What start() leaves for the pieces. See Note [Unaligned requests].
  Range body() const;

  Transfer transfer_;
  File file_;
  Birthplace birthplace_;
  Stage stage_ = Stage::kNew;
  Range remaining_{};
  int64_t pieces_out_ = 0;
  std::optional<Failure> failure_;
  std::promise<void> end_;
  std::shared_future<void> has_ended_ = end_.get_future().share();
};

using RequestPtr = std::shared_ptr<Request>;

}  // namespace torchops::io
