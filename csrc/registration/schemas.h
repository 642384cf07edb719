// Note [Schemas are defined from Python]
// Defining a name twice in a static initializer aborts the process, and a vendor's package may
// have defined one of ours. So the schemas are plain data here. torchops_ds/_library.py defines
// them, where a clash can be an ImportError and where tags need no newer ABI.
#pragma once

#include <string>
#include <vector>

namespace torchops {

std::vector<std::string> optimizer_schemas();

std::string check_step_schema();

}  // namespace torchops
