#include "ops/io/request.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "ops/io/host_buffer.h"

namespace torchops::io {
namespace {

// Below this size a write is a single piece anyway, and allocating ahead only costs time.
constexpr int64_t kSmallestGrowth = 1 << 20;

int open_flags(const Transfer& transfer) {
  if (transfer.direction == Direction::kRead) return O_RDONLY;
  return O_CREAT | (transfer.validate ? O_RDWR : O_WRONLY);
}

}  // namespace

Range checked_range(int64_t offset, int64_t size) {
  constexpr int64_t kLargestEnd = int64_t{1} << 62;
  if (offset < 0 || size < 0 || size > kLargestEnd - offset) {
    throw std::invalid_argument("expected a range within 0 and 2^62 bytes, got " +
                                std::to_string(size) + " bytes at " + std::to_string(offset));
  }
  return {offset, offset + size};
}

Request::Request(Transfer transfer)
    : transfer_(std::move(transfer)),
      file_(transfer_.path, transfer_.name.empty() ? transfer_.path : transfer_.name,
            open_flags(transfer_), transfer_.descriptor) {}

bool Request::overlaps(const Request& other) const {
  return file_.id() == other.file_.id() && range().overlaps(other.range());
}

bool Request::ended() const {
  return has_ended_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

const std::optional<Failure>& Request::wait() const {
  birthplace_.check();
  has_ended_.wait();
  return failure_;
}

Range Request::body() const {
  if (direction() == Direction::kRead) return range();
  const int64_t begin = std::min(round_up_to_page(range().begin), range().end);
  return {begin, std::max(begin, round_down_to_page(range().end))};
}

void Request::start() {
  if (range().size() == 0) return;
  if (direction() == Direction::kRead) {
    file_.require_size(range().end);
  } else {
    if (range().size() >= kSmallestGrowth) file_.grow(range().begin, range().size());
    for (Range edge : {Range{range().begin, body().begin}, Range{body().end, range().end}}) {
      file_.transfer(load({Route::kBuffered, edge}, nullptr));
    }
  }
  if (body().size() > 0) file_.try_direct();
}

Piece Request::next_piece(int64_t block_size, int64_t bounce_size) const {
  if (stage_ == Stage::kNew) return {Route::kStart, {}};
  const auto [begin, end] = remaining_;
  const auto until = [&](Route route, int64_t limit) {
    return Piece{route, {begin, std::min(limit, end)}};
  };
  if (stage_ == Stage::kMoving) {
    if (!file_.direct()) return until(Route::kBuffered, begin + block_size);
    const Range pages{round_up_to_page(begin), round_down_to_page(end)};
    if (pages.size() > 0 && file_.aligned(memory_at(pages.begin))) {
      if (begin < pages.begin) return until(Route::kBounced, pages.begin);
      return until(Route::kInPlace, std::min(begin + block_size, pages.end));
    }
  }
  return until(Route::kBounced, round_down_to_page(begin) + bounce_size);
}

void Request::hand_out(const Piece& piece) {
  ++pieces_out_;
  if (piece.route == Route::kStart) {
    stage_ = Stage::kStarting;
  } else {
    remaining_.begin = piece.range.end;
  }
}

bool Request::take_back(std::optional<Failure> failure) {
  if (!failure_) failure_ = std::move(failure);
  if (--pieces_out_ > 0) return false;
  if (stage_ == Stage::kStarting) {
    stage_ = Stage::kMoving;
    remaining_ = body();
  }
  if (stage_ == Stage::kMoving && remaining_.size() == 0 && transfer_.validate) {
    stage_ = Stage::kComparing;
    remaining_ = range();
  }
  return true;
}

Span Request::load(const Piece& piece, char* bounce) const {
  const auto [begin, end] = piece.range;
  if (piece.route != Route::kBounced) {
    return {direction(), memory_at(begin), begin, end - begin, end - begin};
  }
  if (writing()) {
    std::memcpy(bounce, memory_at(begin), end - begin);
    return {Direction::kWrite, bounce, begin, end - begin, end - begin};
  }
  const int64_t first = round_down_to_page(begin);
  return {Direction::kRead, bounce, first, round_up_to_page(end) - first, end - first};
}

void Request::unload(const Piece& piece, const char* bounce) const {
  if (writing()) return;
  const auto [begin, end] = piece.range;
  const char* from_file = bounce + (begin - round_down_to_page(begin));
  if (stage_ == Stage::kMoving) {
    std::memcpy(memory_at(begin), from_file, end - begin);
  } else if (std::memcmp(memory_at(begin), from_file, end - begin) != 0) {
    throw Failure(EIO, file_.name(),
                  "the file differs from the buffer between bytes " + std::to_string(begin) +
                      " and " + std::to_string(end));
  }
}

void Request::release() {
  transfer_.owner.reset();
  try {
    file_.close();
  } catch (const Failure& failure) {
    if (!failure_) failure_ = failure;
  }
}

}  // namespace torchops::io
