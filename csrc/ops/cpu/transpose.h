// Transposes a matrix of integers, in squares of 16 bytes a side.
#pragma once

#include <cstdint>
#include <cstring>

#include "ops/cpu/shuffle.h"

namespace torchops::cpu {
namespace {

template <class Item>
class Transposer {
 public:
  // to[column * to_stride + row] = from[row * from_stride + column]
  static void run(Item* to, int64_t to_stride, const Item* from, int64_t from_stride, int64_t rows,
                  int64_t columns) {
    const int64_t whole_rows = rows & -kSide, whole_columns = columns & -kSide;
    for (int64_t row = 0; row < whole_rows; row += kSide) {
      for (int64_t column = 0; column < whole_columns; column += kSide) {
        square(to + column * to_stride + row, to_stride, from + row * from_stride + column,
               from_stride);
      }
    }
    for (int64_t row = whole_rows; row < rows; ++row) {
      copy(to + row, to_stride, from + row * from_stride, 1, whole_columns);
    }
    for (int64_t column = whole_columns; column < columns; ++column) {
      copy(to + column * to_stride, 1, from + column, from_stride, rows);
    }
  }

  TORCHOPS_INLINE static void copy(Item* to, int64_t to_stride, const Item* from,
                                   int64_t from_stride, int64_t count) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i)
      memcpy(to + i * to_stride, from + i * from_stride, sizeof(Item));
  }

 private:
  static constexpr int kSide = 16 / sizeof(Item);
  typedef Item Line __attribute__((vector_size(16)));

  // The lanes of two lines in turn, from kFirst on.
  template <int kFirst>
  struct Zip {
    static constexpr int of(int lane) { return kFirst + lane / 2 + lane % 2 * kSide; }
  };

  TORCHOPS_INLINE static void square(Item* to, int64_t to_stride, const Item* from,
                                     int64_t from_stride) {
    Line lines[kSide], zipped[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) memcpy(&lines[i], from + i * from_stride, sizeof(Line));
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kSide / 2; ++i) {
        zipped[2 * i] = shuffled<Zip<0>>(lines[i], lines[i + kSide / 2]);
        zipped[2 * i + 1] = shuffled<Zip<kSide / 2>>(lines[i], lines[i + kSide / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) lines[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) memcpy(to + i * to_stride, &lines[i], sizeof(Line));
  }
};

}  // namespace
}  // namespace torchops::cpu
