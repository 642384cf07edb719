#pragma once

#include <array>
#include <optional>

#include "ops/common/slots.h"
#include "ops/common/view.h"

namespace torchops {

// The views of one slot by role; null where absent. All have one shape.
using SlotViews = std::array<const View*, kRoleCount>;

// How to visit the views together in the memory order of `lead`; nothing if all are plain arrays in
// that order. See Note [Element order].
std::optional<Walk> plan_walk(const char* op, const View& lead, const SlotViews& views,
                              bool row_major = false);

}  // namespace torchops
