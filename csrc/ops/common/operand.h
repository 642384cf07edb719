// All that the checks know of a tensor. Real ones are described through the stable ABI and fake
// ones by Python, so that every kernel makes the same checks in the same words.
#pragma once

#include <string>

#include "ops/common/view.h"

namespace torchops {

struct Device {
  int32_t type = 0, index = -1;
  const char* type_name = "cpu";
  bool is_cpu = true;

  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
  std::string text() const { return type_name + (index < 0 ? "" : ":" + std::to_string(index)); }
};

struct Operand {
  View view;
  Device device;
  const char* dtype_name = "";
  const char* odd_layout = nullptr;  // of a tensor that is not strided
  int64_t storage_bytes = -1;        // -1 if unknown
  int64_t storage_offset = 0;
  bool readable = false;  // view.data is this process's own memory
  bool is_written = false;
};

// What decides how many arrays a parameter has.
struct Outline {
  DType dtype;
  int64_t rank;
};

using TensorHandle = void*;

// Where a call's tensors come from.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual Operand describe(TensorHandle tensor, bool written) = 0;
  virtual void will_describe(TensorHandle) {}  // see Note [Fetching ahead]
  virtual Outline outline(TensorHandle tensor) = 0;

  // A one-element tensor on another device of its type. It lasts as long as the source.
  virtual TensorHandle copy_to(TensorHandle tensor, Device device) = 0;
};

}  // namespace torchops
