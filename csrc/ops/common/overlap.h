// Note [Overlap]
// If two arguments share memory and one is written, the result would depend on thread timing. That
// also arises where the caller did no wrong: Inductor may drop a clone that is passed beside its
// source. So every call proves that what it writes is shared with nothing else.
#pragma once

#include <vector>

#include "ops/common/view.h"

namespace torchops {

class OverlapCheck {
 public:
  explicit OverlapCheck(const char* op) : op_(op) {}

  void reserve(size_t count) { entries_.reserve(count); }

  void add(const View& view, bool written) {
    if (view.numel > 0) entries_.push_back({view, written});
  }

  void add(const OverlapCheck& other) {
    entries_.insert(entries_.end(), other.entries_.begin(), other.entries_.end());
  }

  // Throws if a written element is also part of another view, or twice part of its own. Exact:
  // interleaved views of one buffer pass.
  void run() const;

  struct Entry {
    View view;
    bool written;
  };

 private:
  const char* op_;
  std::vector<Entry> entries_;
};

}  // namespace torchops
