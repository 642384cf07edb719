// Tails and strided tensors are copied to a small buffer, so that they pass through the very loop
// that the rest does.
#pragma once

#include "ops/cpu/kernels.h"

namespace torchops::cpu {

class Staging {
 public:
  // Holds elements [begin, begin + count) of those of the slot's operands. walk may be null.
  Staging(const Slot& slot, const Walk* walk, Roles roles, int64_t begin, int64_t count)
      : slot_(slot), walk_(walk), roles_(roles), begin_(begin), count_(count) {}

  // The largest count, which is a multiple of kTile.
  static int64_t capacity(const Format& format, Roles roles);

  Roles roles() const { return roles_; }
  char* buffer(int role) { return buffers_[role]; }

  // Where the next Staging will probably read, so that the loop over this one can prefetch that.
  const char* next_to_fetch(Role role) const;

  // Fills the buffers, and pads them with zeros to whole granules.
  void gather(Roles roles);
  void scatter(Roles roles);

 private:
  void transfer(Role role, bool inward);
  template <class Item>
  void transfer_strided(Role role, bool inward);

  const Slot& slot_;
  const Walk* walk_;
  Roles roles_;
  int64_t begin_, count_;
  // Not a power of two apart, or their starts would compete for one set of the cache.
  alignas(64) char buffers_[kRoleCount][(kTile + kBlock) * sizeof(double)];
};

}  // namespace torchops::cpu
