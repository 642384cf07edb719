// Note [Tables travel in arguments]
// A CUDA graph keeps a kernel's arguments, whereas a copy from pageable memory cannot be captured,
// and may wait for the device. But arguments are small. So a table goes column by column, each in
// as few bytes as its differences need: most columns are constant, and addresses lie close
// together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace torchops::cuda {

// Word i goes to destination[i * stride]. It is base + (field i << shift).
struct Column {
  uint32_t* destination;
  uint32_t count, base;
  uint16_t stride;
  uint16_t start;  // of its fields, in words behind the payload's last Column
  uint8_t bits;    // of a field: 0, 8, 16 or 32
  uint8_t shift;
};

// What one launch carries.
struct Payload {
  std::vector<Column> columns;
  std::vector<uint32_t> fields;

  size_t bytes() const {
    return columns.size() * sizeof(Column) + fields.size() * sizeof(uint32_t);
  }
};

class Payloads {
 public:
  explicit Payloads(size_t bytes_each) : bytes_each_(bytes_each) {}

  // A table whose rows have a whole number of words.
  void add(void* destination, const void* rows, size_t count, size_t row_bytes);

  std::span<const Payload> all() const { return payloads_; }

 private:
  void add_column(Column column, const char* source);

  size_t bytes_each_;
  std::vector<Payload> payloads_;
};

}  // namespace torchops::cuda
