// Note [Factored rules]
// Such a rule keeps a statistic of the squared gradient for each row and each column of the last
// two dimensions. A vector is one row, and has column statistics only. Before the rule's passes,
// the back end sums the squares and advances the statistics:
//
//   struct Statistics {
//     V advanced(V statistic, V mean_square) const;
//     V row_factor(V statistic, V mean_of_the_matrix) const;  // the passes have these two as well
//     V column_factor(V statistic) const;
//   };
//
// The passes get the product of an element's two factors. So their elements are in row-major
// order. Factors are made ahead only where they are far fewer than the elements. Those of a vector
// or of a stack of 3 x 3 matrices would take as much memory as the parameter, so each pass makes
// them as it goes. The two halves of a sharded step are given factors in place of the statistics.
#pragma once

#include <cstdint>

#include "ops/common/rule.h"

namespace torchops {

// The statistics or the factors of one tensor, in its Real. All its matrices lie one after another.
struct Factors {
  static constexpr int64_t kLong = 32;  // a line of so many elements has its factor made ahead

  char *of_rows = nullptr, *of_columns = nullptr;  // a vector has no `of_rows`
  char* means = nullptr;                           // of each matrix's rows, if those are ahead
  int64_t matrices = 0, rows = 0, columns = 0;     // an empty tensor has no matrices
  int32_t has_row_factors = true, has_column_factors = true;  // or else statistics

  TORCHOPS_INLINE bool is_tall() const { return rows >= kLong; }

  // What the passes read beside these statistics. take(count) gives room for what is made ahead.
  template <class Take>
  Factors for_passes(const Take& take) const {
    Factors made = *this;
    made.has_column_factors = is_tall();
    made.has_row_factors = is_tall() && columns >= kLong;
    if (made.has_column_factors) made.of_columns = take(matrices * columns);
    if (made.has_row_factors) made.of_rows = take(matrices * rows);
    if (is_tall() && !made.has_row_factors) made.means = take(matrices);
    return made;
  }

  // Of a matrix's row statistics. `height` is `rows`, from a caller that may have it as a constant.
  template <class T>
  TORCHOPS_INLINE T mean(int64_t matrix, int64_t height) const {
    if (means) return reinterpret_cast<const T*>(means)[matrix];
    const T* values = row_values<T>() + matrix * height;
    double sum = values[0];
    TORCHOPS_KEEP_LOOP
    for (int row = 1; row < height; ++row) sum += values[row];
    return sum / height;
  }

  template <class T>
  TORCHOPS_INLINE T* row_values() const {
    return reinterpret_cast<T*>(of_rows);
  }

  template <class T>
  TORCHOPS_INLINE T* column_values() const {
    return reinterpret_cast<T*>(of_columns);
  }
};

// Walks over a tensor's elements, and divides only at the start.
template <class T>
class FactorCursor {
 public:
  TORCHOPS_INLINE FactorCursor(const Factors& factors, uint64_t index)
      : factors_(factors),
        row_(index / uint64_t(factors.columns)),
        column_(index - row_ * factors.columns),
        matrix_(uint64_t(row_) / uint64_t(factors.rows)) {}

  template <class Pass>
  TORCHOPS_INLINE T row_factor(const Pass& pass) const {
    if (!factors_.of_rows) return 1;
    const T value = factors_.template row_values<T>()[row_];
    if (factors_.has_row_factors) return value;
    return pass.row_factor(value, factors_.template mean<T>(matrix_, factors_.rows));
  }

  // `value` is from column_values().
  template <class Pass, class V>
  TORCHOPS_INLINE V column_factor(const Pass& pass, V value) const {
    return factors_.has_column_factors ? value : pass.column_factor(value);
  }

  TORCHOPS_INLINE bool starts_a_row() const { return column_ == 0; }

  // Those of the elements from here to the end of the row.
  TORCHOPS_INLINE const T* column_values() const {
    return factors_.template column_values<T>() + matrix_ * factors_.columns + column_;
  }

  TORCHOPS_INLINE int64_t left_in_row() const { return factors_.columns - column_; }

  // By at most left_in_row().
  TORCHOPS_INLINE void advance(int64_t count) {
    if ((column_ += count) < factors_.columns) return;
    column_ = 0;
    if (++row_ == (matrix_ + 1) * factors_.rows) ++matrix_;
  }

 private:
  const Factors factors_;
  int64_t row_, column_, matrix_;  // rows are counted through all matrices
};

}  // namespace torchops
