#include "ops/cpu/staging.h"

#include <algorithm>
#include <cstring>

#include "ops/cpu/transpose.h"

namespace torchops::cpu {

int64_t Staging::capacity(const Format& format, Roles roles) {
  int widest = 2;
  for (int role = 0; role < kRoleCount; ++role) {
    if (contains(roles, Role(role))) widest = std::max(widest, size_of(format.dtypes[role]));
  }
  return kTile * sizeof(double) / widest;
}

// Under channels_last, an output channel covers the same bytes in either order. Its first element
// needs lines from all over those, so the loop must be a whole channel ahead.
const char* Staging::next_to_fetch(Role role) const {
  const bool is_by_channels =
      walk_->rank == 3 && walk_->strides[role][2] == walk_->sizes[0] * walk_->sizes[1];
  if (!is_by_channels) return buffers_[role];
  const int64_t ahead = begin_ + count_ + walk_->strides[role][2];
  return slot_.data[role] + std::min(ahead, slot_.numel) * size_of(slot_.format.dtypes[role]);
}

template <class Item>
void Staging::transfer_strided(Role role, bool inward) {
  const int64_t length = walk_->sizes[0], stride = walk_->strides[role][0];
  const bool is_transposed = walk_->rank > 1 && walk_->strides[role][1] == 1;
  for (int64_t done = 0, run; done < count_; done += run) {
    const int64_t index = begin_ + done, left = count_ - done;
    Item* memory = reinterpret_cast<Item*>(slot_.data[role]) + walk_->offset(role, index);
    Item* staged = reinterpret_cast<Item*>(buffers_[role]) + done;
    run = std::min(left, length - index % length);
    if (is_transposed && run == length) {
      const int64_t lines =
          std::min(left / length, walk_->sizes[1] - index / length % walk_->sizes[1]);
      inward ? Transposer<Item>::run(staged, length, memory, stride, length, lines)
             : Transposer<Item>::run(memory, stride, staged, length, lines, length);
      run = lines * length;
    } else if (stride == 1) {
      std::memcpy(inward ? staged : memory, inward ? memory : staged, run * sizeof(Item));
    } else {
      inward ? Transposer<Item>::copy(staged, 1, memory, stride, run)
             : Transposer<Item>::copy(memory, stride, staged, 1, run);
    }
  }
}

void Staging::transfer(Role role, bool inward) {
  const int width = size_of(slot_.format.dtypes[role]);
  if (walk_ && contains(walk_->strided, role)) {
    return width == 1   ? transfer_strided<uint8_t>(role, inward)
           : width == 2 ? transfer_strided<uint16_t>(role, inward)
           : width == 4 ? transfer_strided<uint32_t>(role, inward)
                        : transfer_strided<uint64_t>(role, inward);
  }
  char *memory = slot_.data[role] + begin_ * width, *staged = buffers_[role];
  std::memcpy(inward ? staged : memory, inward ? memory : staged, count_ * width);
}

void Staging::gather(Roles roles) {
  for (int role = 0; role < kRoleCount; ++role) {
    if (!contains(roles & roles_, Role(role))) continue;
    transfer(Role(role), true);
    const int width = size_of(slot_.format.dtypes[role]);
    std::memset(buffers_[role] + count_ * width, 0,
                (-count_ & (granule(slot_.format) - 1)) * width);
  }
}

void Staging::scatter(Roles roles) {
  for (int role = 0; role < kRoleCount; ++role) {
    if (contains(roles & roles_, Role(role))) transfer(Role(role), false);
  }
}

}  // namespace torchops::cpu
