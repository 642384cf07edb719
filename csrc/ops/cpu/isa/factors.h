// The factors of a tile's elements. See Note [Factored rules].
#pragma once

#include "ops/cpu/isa/vector.h"
#include "ops/cpu/kernels.h"

namespace torchops::cpu {
namespace {

// Vectors may be stored beyond the end of a row, as the next row overwrites that.
template <class Pass>
class TileFactors {
 public:
  using T = typename Pass::Real;

  // For the tile that starts at `tile`, with zeros for its padding.
  __attribute__((noinline)) const T* make(const Pass& pass, const Span& span, int64_t tile) {
    const int64_t first = span.first + tile;
    const int64_t count = span.end - first < kTile ? span.end - first : kTile;
    const Factors factors = *span.factors;
    T* made = products_;
    if (!factors.of_rows || factors.columns >= kWide) {
      by_rows(pass, factors, first, count);
    } else {
      with_shape(factors, [&](auto rows, auto columns) __attribute__((always_inline)) {
        made += by_matrices(pass, factors, rows, columns, first, count);
      });
    }
    memset(made + count, 0, (-count & (kBlock - 1)) * sizeof(T));
    return made;
  }

 private:
  using V = Vector<T>;
  using Short = Vector<T, 16>;
  static constexpr int64_t kWide = 64;

  TORCHOPS_INLINE void by_rows(const Pass pass, const Factors& factors, int64_t first,
                               int64_t count) {
    FactorCursor<T> cursor(factors, first);
    for (int64_t done = 0, run; done < count; done += run, cursor.advance(run)) {
      run = cursor.left_in_row() < count - done ? cursor.left_in_row() : count - done;
      const V of_row(cursor.row_factor(pass));
      const T* values = cursor.column_values();
      for (int64_t i = 0; i < run; i += V::kLanes) {
        (of_row * cursor.column_factor(pass, V::load_at_most(values + i, run - i)))
            .store(products_ + done + i);
      }
    }
  }

  // Takes the roots of many short lines together. It makes whole rows, and whole matrices unless
  // they are tall. Returns the place of `first` among them.
  template <class Size, class OtherSize>
  TORCHOPS_INLINE int64_t by_matrices(const Pass pass, const Factors& factors, Size rows,
                                      OtherSize columns, int64_t first, int64_t count) {
    const bool is_tall = rows >= Factors::kLong;
    const int64_t unit = is_tall ? 1 : int64_t{rows};
    const int64_t begin = first / (unit * columns) * unit;
    const int64_t end = ((first + count - 1) / (unit * columns) + 1) * unit;
    const int64_t first_matrix = begin / rows, matrices = (end - 1) / rows + 1 - first_matrix;
    const auto for_each_matrix = [&](auto visit) __attribute__((always_inline)) {
      for (int64_t matrix = 0, row = 0; matrix < matrices; ++matrix) {
        const int64_t bottom = (first_matrix + matrix + 1) * rows;
        const int64_t height =
            is_tall ? (bottom < end ? bottom : end) - begin - row : int64_t{rows};
        visit(matrix, row, height);
        row += height;
      }
    };

    if (!factors.has_row_factors) {
      for_each_matrix([&](int64_t matrix, int64_t top, int64_t height)
                          __attribute__((always_inline)) {
                            const Short mean(factors.mean<T>(first_matrix + matrix, rows));
                            for (int64_t row = 0; row < height; row += Short::kLanes)
                              mean.store(of_rows_ + top + row);
                          });
      V(1).store(of_rows_ + end - begin);
    }
    const T* values = factors.row_values<T>() + begin;
    for (int64_t i = 0; i < end - begin; i += V::kLanes) {
      const V value = V::load_at_most(values + i, end - begin - i);
      (factors.has_row_factors ? value : pass.row_factor(value, V::load(of_rows_ + i)))
          .store(of_rows_ + i);
    }
    values = factors.column_values<T>() + first_matrix * columns;
    for (int64_t i = 0; i < matrices * columns; i += V::kLanes) {
      const V value = V::load_at_most(values + i, matrices * columns - i);
      (factors.has_column_factors ? value : pass.column_factor(value)).store(of_columns_ + i);
    }
    V(1).store(of_columns_ + matrices * columns);
    for_each_matrix([&](int64_t matrix, int64_t top, int64_t height)
                        __attribute__((always_inline)) {
#pragma GCC unroll 3
                          for (int64_t row = 0; row < height; ++row) {
                            const Short of_row(of_rows_[top + row]);
                            for (int64_t column = 0; column < columns; column += Short::kLanes) {
                              (of_row * Short::load(of_columns_ + matrix * columns + column))
                                  .store(products_ + (top + row) * columns + column);
                            }
                          }
                        });
    return first - begin * columns;
  }

  // Each has room for a matrix at either end that the tile only touches, and for a last vector.
  alignas(kVectorBytes) T products_[kTile + 2 * Factors::kLong * kWide + kBlock];
  alignas(kVectorBytes) T of_rows_[kTile + 2 * Factors::kLong + kBlock];
  alignas(kVectorBytes) T of_columns_[kTile + 2 * kWide + kBlock];
};

}  // namespace
}  // namespace torchops::cpu
