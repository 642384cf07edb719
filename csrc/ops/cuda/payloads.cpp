#include "ops/cuda/payloads.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace torchops::cuda {
namespace {

constexpr size_t kWordBytes = sizeof(uint32_t);

uint32_t word_at(const char* source, size_t index) {
  uint32_t word;
  std::memcpy(&word, source + index * kWordBytes, sizeof word);
  return word;
}

// The fewest bits that tell the words of a column apart.
void choose_fields(Column& column, const char* source) {
  const uint32_t first = word_at(source, 0);
  uint32_t lowest = first, highest = first, varying = 0;
  for (size_t i = 0; i < column.count; ++i) {
    const uint32_t word = word_at(source, i * column.stride);
    lowest = std::min(lowest, word);
    highest = std::max(highest, word);
    varying |= word ^ first;
  }
  column.base = lowest;
  if (varying == 0) return;
  column.shift = std::countr_zero(varying);
  const unsigned needed = std::bit_width((highest - lowest) >> column.shift);
  column.bits = std::max(8u, std::bit_ceil(needed));
}

template <class Field>
void write_fields(const Column column, const char* source, void* fields) {
  for (size_t i = 0; i < column.count; ++i) {
    const Field field = (word_at(source, i * column.stride) - column.base) >> column.shift;
    std::memcpy(static_cast<char*>(fields) + i * sizeof field, &field, sizeof field);
  }
}

}  // namespace

void Payloads::add(void* destination, const void* rows, size_t count, size_t row_bytes) {
  if (count == 0) return;
  size_t words = row_bytes / kWordBytes;
  if (count * kWordBytes <= sizeof(Column)) {  // so few rows are shorter as one column
    count *= words;
    words = 1;
  }
  for (size_t word = 0; word < words; ++word) {
    add_column({.destination = static_cast<uint32_t*>(destination) + word,
                .count = static_cast<uint32_t>(count),
                .stride = static_cast<uint16_t>(words)},
               static_cast<const char*>(rows) + word * kWordBytes);
  }
}

void Payloads::add_column(Column rest, const char* source) {
  choose_fields(rest, source);
  while (rest.count > 0) {
    if (payloads_.empty() || payloads_.back().bytes() + sizeof(Column) + kWordBytes > bytes_each_) {
      payloads_.emplace_back().fields.reserve(bytes_each_ / kWordBytes);
    }
    Payload& payload = payloads_.back();
    Column part = rest;
    part.start = payload.fields.size();
    if (part.bits > 0) {
      const size_t room = bytes_each_ - payload.bytes() - sizeof(Column);
      part.count = std::min<size_t>(rest.count, room * 8 / part.bits);
      payload.fields.resize(part.start + (part.count * part.bits + 31) / 32);
      const auto write = part.bits == 8    ? write_fields<uint8_t>
                         : part.bits == 16 ? write_fields<uint16_t>
                                           : write_fields<uint32_t>;
      write(part, source, &payload.fields[part.start]);
    }
    payload.columns.push_back(part);
    rest.count -= part.count;
    rest.destination += size_t{part.count} * part.stride;
    source += size_t{part.count} * part.stride * kWordBytes;
  }
}

}  // namespace torchops::cuda
