#pragma once

#include <string>

#include "ops/common/errors.h"

namespace torchops {

// A kernel that runs on the host. Only one that touches no element can serve another key than CPU.
void register_host_kernel(const std::string& dispatch_key, const std::string& op,
                          ErrorRaiser raise);

}  // namespace torchops
