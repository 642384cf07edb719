// Tails and strided tensors are copied to a small buffer, so that they pass through the very loop
// that the rest does.
#pragma once

#include "ops/cpu/kernels.h"

namespace torchops::cpu {

class Staging {
 public:
  // Holds elements [begin, begin + count) of the slot; count is at most kTile. walk may be null.
  Staging(const Slot& slot, const Walk* walk, int64_t begin, int64_t count)
      : slot_(slot), walk_(walk), begin_(begin), count_(count) {}

  char* buffer(int role) { return buffers_[role]; }

  // Fills the buffers, and pads them with zeros to whole granules.
  void gather(Roles roles);
  void scatter(Roles roles);

 private:
  void transfer(Role role, bool inward);

  const Slot& slot_;
  const Walk* walk_;
  int64_t begin_, count_;
  // Not a power of two apart, or their starts would compete for one set of the cache.
  alignas(64) char buffers_[kRoleCount][(kTile + kBlock) * sizeof(double)];
};

}  // namespace torchops::cpu
