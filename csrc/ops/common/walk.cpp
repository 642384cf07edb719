#include "ops/common/walk.h"

#include <algorithm>
#include <vector>

namespace torchops {

std::optional<Walk> plan_walk(const char* op, const View& lead, const SlotViews& views,
                              bool row_major) {
  const auto all_views = [&](auto&& holds) {
    for (int role = 0; role < kRoleCount; ++role) {
      if (views[role] && !holds(role, *views[role])) return false;
    }
    return true;
  };
  if (lead.numel <= 1 || all_views([](int, const View& view) { return view.contiguous; })) {
    return std::nullopt;
  }

  std::vector<int64_t> inner_first;
  for (int64_t d = lead.rank - 1; d >= 0; --d) {
    if (lead.size_data[d] > 1) inner_first.push_back(d);
  }
  if (!row_major) {
    std::ranges::stable_sort(inner_first, {}, [&](int64_t d) { return lead.stride_data[d]; });
  }

  Walk walk{};
  for (const int64_t d : inner_first) {
    const int last = walk.rank - 1;
    const auto continues_last = [&](int role, const View& view) {
      return view.stride_data[d] == walk.strides[role][last] * walk.sizes[last];
    };
    if (last >= 0 && all_views(continues_last)) {
      walk.sizes[last] *= lead.size_data[d];
      continue;
    }
    if (walk.rank == kMaxRank) {
      refuse(op, lead.argument,
             "at most " + std::to_string(kMaxRank) + " dimensions in a non-contiguous layout",
             "shape " + shape_text(lead.sizes()));
    }
    walk.sizes[walk.rank] = lead.size_data[d];
    for (int role = 0; role < kRoleCount; ++role) {
      if (views[role]) walk.strides[role][walk.rank] = views[role]->stride_data[d];
    }
    ++walk.rank;
  }
  for (int64_t d = 0, plain = 1; d < walk.rank; plain *= walk.sizes[d++]) {
    for (int role = 0; role < kRoleCount; ++role) {
      if (views[role] && walk.strides[role][d] != plain) walk.strided |= 1u << role;
    }
  }
  if (walk.strided == 0) return std::nullopt;
  walk.has_shared_offsets = walk.strided == kRoleSet<kWeight, kGrad> &&
                            std::ranges::equal(walk.strides[kWeight], walk.strides[kGrad]) &&
                            std::max(lead.numel, views[kGrad]->extent) <= INT32_MAX;
  return walk;
}

}  // namespace torchops
