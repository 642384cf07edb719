#include "ops/common/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

namespace torchops {
namespace {

using Entry = OverlapCheck::Entry;
using Cluster = std::vector<const Entry*>;

uintptr_t begin_of(const View& view) { return reinterpret_cast<uintptr_t>(view.data); }
uintptr_t end_of(const View& view) { return begin_of(view) + view.extent * size_of(view.dtype); }

struct Dimension {
  int64_t stride, size;
};

// Innermost first, without dimensions that add no new address.
std::vector<Dimension> dimensions(const View& view) {
  std::vector<Dimension> found;
  for (int64_t d = 0; d < view.rank; ++d) {
    if (view.size_data[d] > 1 && view.stride_data[d] > 0) {
      found.push_back({view.stride_data[d], view.size_data[d]});
    }
  }
  std::ranges::sort(found, {}, &Dimension::stride);
  return found;
}

// True of all that slicing and permuting give. Other layouts need the bitmap.
bool plainly_distinct(const View& view) {
  if (view.contiguous) return true;
  int64_t extent = 1, numel = 1;
  for (const auto [stride, size] : dimensions(view)) {
    if (stride < extent) return false;
    extent += stride * (size - 1);
    numel *= size;
  }
  return numel == view.numel;
}

// Calls visit(begin, end) on each run of adjacent bytes until one call returns true.
template <class Visit>
bool any_run(const View& view, Visit&& visit) {
  if (view.contiguous) return visit(begin_of(view), end_of(view));
  const std::vector<Dimension> dims = dimensions(view);
  const int64_t width = size_of(view.dtype);
  int64_t run = 1;
  size_t outer = 0;
  while (outer < dims.size() && dims[outer].stride == run) run *= dims[outer++].size;

  std::vector<int64_t> index(dims.size());
  for (uintptr_t at = begin_of(view);;) {
    if (visit(at, at + run * width)) return true;
    size_t d = outer;
    for (; d < dims.size() && ++index[d] == dims[d].size; ++d) {
      at -= (dims[d].size - 1) * dims[d].stride * width;
      index[d] = 0;
    }
    if (d == dims.size()) return false;
    at += dims[d].stride * width;
  }
}

// One bit for each byte of an address range. calloc maps pages only as they are touched.
class Bitmap {
 public:
  Bitmap(uintptr_t begin, uintptr_t end)
      : base_(begin),
        words_(static_cast<uint64_t*>(std::calloc((end - begin) / 64 + 1, 8)), &std::free) {
    if (!words_) throw std::bad_alloc();
  }

  // Whether the view meets a marked byte; if `mark`, its own are marked on the way.
  bool meets(const View& view, bool mark) {
    return any_run(view, [&](uintptr_t begin, uintptr_t end) {
      for (uintptr_t bit = begin - base_, stop = end - base_; bit < stop;) {
        const uintptr_t count = std::min(64 - bit % 64, stop - bit);
        const uint64_t mask = ~uint64_t{0} >> (64 - count) << bit % 64;
        uint64_t& word = words_[bit / 64];
        if (word & mask) return true;
        if (mark) word |= mask;
        bit += count;
      }
      return false;
    });
  }

 private:
  uintptr_t base_;
  std::unique_ptr<uint64_t[], decltype(&std::free)> words_;
};

[[noreturn]] void refuse_self_overlap(const char* op, const View& view) {
  refuse(op, view.argument, "a separate address for each element",
         "strides " + shape_text({view.stride_data, static_cast<size_t>(view.rank)}));
}

// The exact test, for views whose address ranges run into each other.
void check_cluster(const char* op, Cluster cluster, uintptr_t begin, uintptr_t end) {
  std::ranges::sort(cluster, {}, [](const Entry* e) { return std::pair(!e->written, e); });
  Bitmap written(begin, end);
  for (const Entry* entry : cluster) {
    if (!written.meets(entry->view, entry->written)) continue;
    Bitmap culprit(begin, end);
    if (culprit.meets(entry->view, true) && entry->written) refuse_self_overlap(op, entry->view);
    for (const Entry* other : cluster) {
      if (other != entry && other->written && culprit.meets(other->view, false)) {
        const auto [first, second] = std::minmax(entry, other);
        refuse(op, second->view.argument, "memory of its own",
               "an overlap with " + first->view.argument.text());
      }
    }
    // Only an input that repeats its own elements ends the marking above too early to find it.
    refuse(op, entry->view.argument, "memory of its own", "an overlap with a written tensor");
  }
}

struct Extent {
  uintptr_t begin;
  const Entry* entry;
};

// A radix sort: comparing unordered addresses would cost more than all other checks together.
void sort_by_address(std::vector<Extent>& extents) {
  if (extents.size() < 256) {
    std::ranges::sort(extents, {}, &Extent::begin);
    return;
  }
  uintptr_t varying = 0;
  for (const Extent& extent : extents) varying |= extent.begin ^ extents[0].begin;
  std::vector<Extent> sorted(extents.size());
  constexpr int kBits = 10;
  constexpr uintptr_t kMask = (1 << kBits) - 1;
  while (varying != 0) {
    const int shift = __builtin_ctzll(varying);
    std::array<size_t, kMask + 2> starts{};
    for (const Extent& extent : extents) ++starts[(extent.begin >> shift & kMask) + 1];
    for (size_t digit = 0; digit < kMask; ++digit) starts[digit + 1] += starts[digit];
    for (const Extent& extent : extents) sorted[starts[extent.begin >> shift & kMask]++] = extent;
    extents.swap(sorted);
    varying &= ~(kMask << shift);
  }
}

}  // namespace

void OverlapCheck::run() const {
  std::vector<Extent> extents;
  extents.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const View& view = entry.view;
    extents.push_back({begin_of(view), &entry});
    if (!entry.written || plainly_distinct(view)) continue;
    for (int64_t d = 0; d < view.rank; ++d) {
      if (view.size_data[d] > 1 && view.stride_data[d] == 0) refuse_self_overlap(op_, view);
    }
    check_cluster(op_, {&entry}, begin_of(view), end_of(view));
  }
  sort_by_address(extents);

  for (size_t first = 0, next; first < extents.size(); first = next) {
    uintptr_t end = end_of(extents[first].entry->view);
    bool any_written = extents[first].entry->written;
    for (next = first + 1; next < extents.size() && extents[next].begin < end; ++next) {
      end = std::max(end, end_of(extents[next].entry->view));
      any_written |= extents[next].entry->written;
    }
    if (next - first == 1 || !any_written) continue;
    Cluster cluster;
    for (size_t i = first; i < next; ++i) cluster.push_back(extents[i].entry);
    check_cluster(op_, std::move(cluster), extents[first].begin, end);
  }
}

}  // namespace torchops
