// See Note [Schemas are defined from Python].
#pragma once

#include <string>
#include <vector>

namespace torchops {

// Every op mutates the token, which is what keeps a compiler from dropping or reordering them.
inline std::vector<std::string> swap_schemas() {
  return {
      "swap_out(Tensor(z!) token, Tensor tensor, str path, SymInt offset=0) -> ()",
      "swap_in(Tensor(z!) token, Tensor(a!) out, str path, SymInt offset=0) -> ()",
      "swap_out_async(Tensor(z!) token, Tensor tensor, str path, SymInt offset=0) -> ()",
      "swap_prefetch(Tensor(z!) token, str path, SymInt nbytes, SymInt offset=0) -> ()",
      "swap_wait(Tensor(z!) token) -> ()",
  };
}

}  // namespace torchops
