#include "ops/cpu/staging.h"

#include <algorithm>
#include <cstring>

namespace torchops::cpu {
namespace {

// Steps are in bytes.
template <int kWidth>
void copy_strided(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count) {
  if (to_step == kWidth && from_step == kWidth) {
    std::memcpy(to, from, count * kWidth);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kWidth);
}

}  // namespace

void Staging::transfer(Role role, bool inward) {
  const int width = size_of(slot_.format.dtypes[role]);
  if (!walk_) {
    char *memory = slot_.data[role] + begin_ * width, *staged = buffers_[role];
    std::memcpy(inward ? staged : memory, inward ? memory : staged, count_ * width);
    return;
  }
  const auto copy = width == 1   ? copy_strided<1>
                    : width == 2 ? copy_strided<2>
                    : width == 4 ? copy_strided<4>
                                 : copy_strided<8>;
  const int64_t step = walk_->strides[role][0] * width;
  for (int64_t done = 0, run; done < count_; done += run) {
    const int64_t index = begin_ + done;
    run = std::min(count_ - done, walk_->sizes[0] - index % walk_->sizes[0]);
    char* memory = slot_.data[role] + walk_->offset(role, index) * width;
    char* staged = buffers_[role] + done * width;
    if (inward) {
      copy(staged, width, memory, step, run);
    } else {
      copy(memory, step, staged, width, run);
    }
  }
}

void Staging::gather(Roles roles) {
  for (int role = 0; role < kRoleCount; ++role) {
    if (!contains(roles, Role(role))) continue;
    transfer(Role(role), true);
    const int width = size_of(slot_.format.dtypes[role]);
    std::memset(buffers_[role] + count_ * width, 0,
                (-count_ & (granule(slot_.format) - 1)) * width);
  }
}

void Staging::scatter(Roles roles) {
  for (int role = 0; role < kRoleCount; ++role) {
    if (contains(roles, Role(role))) transfer(Role(role), false);
  }
}

}  // namespace torchops::cpu
