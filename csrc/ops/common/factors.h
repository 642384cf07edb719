// Note [Factored rules]
// Such a rule keeps a statistic of the squared gradient for each row and each column of the last
// two dimensions. A vector is one row, and has column statistics only. Before the rule's passes,
// the back end sums the squares, advances the statistics, and makes a factor of each:
//
//   struct Statistics {
//     T advanced(T statistic, T mean_square) const;
//     T row_factor(T statistic, T mean_of_the_matrix) const;
//     T column_factor(T statistic) const;
//   };
//
// The passes get the product of an element's two factors. So their elements are in row-major
// order. The two halves of a sharded step are given ready factors in place of the statistics.
#pragma once

#include <cstdint>

#include "ops/common/rule.h"

namespace torchops {

// The statistics or the factors of one tensor, in its Real. All its matrices lie one after another.
struct Factors {
  char *of_rows = nullptr, *of_columns = nullptr;  // a vector has no `of_rows`
  int64_t matrices = 0, rows = 0, columns = 0;     // an empty tensor has no matrices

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

  TORCHOPS_INLINE T row_factor() const {
    return factors_.of_rows ? factors_.template row_values<T>()[row_] : T(1);
  }

  // Those of the elements from here to the end of the row.
  TORCHOPS_INLINE const T* column_factors() const {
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
