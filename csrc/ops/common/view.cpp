#include "ops/common/view.h"

#include <cmath>
#include <cstdio>
#include <stdexcept>

namespace torchops {

std::string ArgumentName::text() const {
  return index < 0 ? name : std::string(name) + "[" + std::to_string(index) + "]";
}

void refuse(const char* op, ArgumentName argument, const std::string& expected,
            const std::string& got) {
  throw std::invalid_argument(std::string(op) + ": " + argument.text() + ": expected " + expected +
                              ", got " + got);
}

double checked(const char* op, ArgumentName argument, double value, Range range) {
  if (!range.contains(value)) refuse(op, argument, range.text, number_text(value));
  return value;
}

std::string number_text(double value) {
  if (std::isnan(value)) return "nan";
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", value);
  return text;
}

std::string shape_text(std::span<const int64_t> sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

}  // namespace torchops
