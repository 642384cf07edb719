// Advances a factored rule's statistics, and makes what is made ahead. See Note [Factored rules].
#pragma once

#include <memory>
#include <numeric>

#include "ops/cpu/isa/vector.h"
#include "ops/cpu/pass.h"

namespace torchops::cpu {
namespace {

template <template <class> class Statistics>
class FactorMaker {
 public:
  // Takes all the memory that it needs, and changes nothing yet.
  FactorMaker(const Workload& workload, const Pass& pass) : workload_(workload), pass_(pass) {
    for (size_t i = 0; i < workload.slots.size(); ++i) {
      const Slot& slot = workload.slots[i];
      const Factors& own = workload.statistics[slot.number];
      const auto take = [&](int64_t count) {
        return rooms_.emplace_back(new char[count * (slot.format.is_double() ? 8 : 4)]).get();
      };
      factors_.resize(slot.number + 1);
      factors_[slot.number] = own.for_passes(take);
      const int64_t bands = own.matrices * bands_of(own);
      band_sums_.push_back(own.is_tall() ? take(bands * own.columns) : nullptr);
      if (slot.numel == 0) continue;
      own.of_rows ? cut(bands_, i, bands, band_size(own)) : cut(bands_, i, own.columns, 1);
      if (own.is_tall()) cut(matrices_, i, own.matrices, matrix_work(own));
    }
  }

  // What the passes read, which lasts as long as this object.
  std::span<const Factors> run(Threads& threads) {
    const auto in_its_real = [&](auto work) {
      return [&, work](Chunk& chunk) {
        const Slot& slot = workload_.slots[chunk.slot];
        const TensorFacts facts{pass_.step_of(slot)};
        slot.format.is_double() ? work(Statistics<double>(pass_.settings(slot), facts), chunk)
                                : work(Statistics<float>(pass_.settings(slot), facts), chunk);
      };
    };
    for_each_chunk(threads, bands_,
                   in_its_real([&](const auto& rule, Chunk& chunk) { sum_bands(rule, chunk); }));
    for_each_chunk(threads, matrices_,
                   in_its_real([&](const auto& rule, Chunk& chunk) { finish(rule, chunk); }));
    return factors_;
  }

 private:
  // A band of so many rows has sums of its own for the columns, so threads change no order.
  static constexpr int64_t kBand = 128;
  // Shorter rows are squared many at a time, in a buffer that holds any matrix that is not tall.
  static constexpr int64_t kWide = 128, kSquares = Factors::kLong * kWide;

  static int64_t bands_of(const Factors& shape) { return (shape.rows + kBand - 1) / kBand; }
  static int64_t band_size(const Factors& shape) {
    return std::min(shape.rows, kBand) * shape.columns;
  }
  static int64_t matrix_work(const Factors& shape) {
    return shape.rows + bands_of(shape) * shape.columns;
  }

  // A chunk begins with the number of an item, and counts `size` for each.
  static void cut(std::vector<Chunk>& chunks, size_t slot, int64_t items, int64_t size) {
    const int64_t at_once = std::max<int64_t>(1, kChunk / size);
    for (int64_t first = 0; first < items; first += at_once) {
      chunks.push_back({slot, first, std::min(at_once, items - first) * size});
    }
  }

  template <class T>
  void sum_bands(const Statistics<T>& rule, const Chunk& chunk) const {
    const Slot& slot = workload_.slots[chunk.slot];
    const Factors& own = workload_.statistics[slot.number];
    if (!own.of_rows) return sum_flat(rule, slot, 0, chunk.begin, chunk.begin + chunk.count);
    const int64_t end = chunk.begin + chunk.count / band_size(own);
    if (own.is_tall()) {
      for (int64_t band = chunk.begin; band < end; ++band) {
        sum_band(rule, slot, band,
                 reinterpret_cast<T*>(band_sums_[chunk.slot]) + band * own.columns);
      }
    } else if (own.columns >= kWide) {
      for (int64_t matrix = chunk.begin; matrix < end; ++matrix)
        sum_flat(rule, slot, matrix, 0, own.columns);
    } else {
      T column_sums[kSquares + 4];
      for (int64_t matrix = chunk.begin, count; matrix < end; matrix += count) {
        count = std::min(kSquares / band_size(own), end - matrix);
        with_shape(own, [&](auto rows, auto columns) {
          sum_short_rows<false>(rule, slot, matrix * rows, count, rows, columns, column_sums);
        });
        advance(rule, own.column_values<T>() + matrix * own.columns, column_sums,
                count * own.columns, own.rows);
      }
    }
  }

  // Of a tall matrix.
  template <class T>
  void sum_band(const Statistics<T>& rule, const Slot& slot, int64_t band, T* column_sums) const {
    const Factors& own = workload_.statistics[slot.number];
    const int64_t top = band / bands_of(own) * own.rows, first = band % bands_of(own) * kBand;
    const int64_t end = top + std::min(first + kBand, own.rows);
    if (own.columns >= kWide) {
      std::fill_n(column_sums, own.columns, T(0));
      for (int64_t row = top + first; row < end; ++row) {
        const T mean =
            add_squares(rule, slot, row * own.columns, own.columns, column_sums) / own.columns;
        own.row_values<T>()[row] = rule.advanced(own.row_values<T>()[row], mean);
      }
      return;
    }
    T sums[kWide + 4] = {};
    for (int64_t row = top + first, count; row < end; row += count) {
      count = std::min(kSquares / own.columns, end - row);
      with_columns(own, [&](auto columns) {
        sum_short_rows<true>(rule, slot, row, 1, count, columns, sums);
      });
    }
    std::copy_n(sums, own.columns, column_sums);
  }

  // A matrix of few long rows, or some of a vector's columns.
  template <class T>
  void sum_flat(const Statistics<T>& rule, const Slot& slot, int64_t matrix, int64_t begin,
                int64_t end) const {
    const Factors& own = workload_.statistics[slot.number];
    double row_sums[Factors::kLong] = {};
    T column_sums[kSquares];
    for (int64_t column = begin, count; column < end; column += count) {
      std::fill_n(column_sums, count = std::min(kSquares, end - column), T(0));
      for (int64_t row = 0; row < own.rows; ++row) {
        row_sums[row] += add_squares(rule, slot, (matrix * own.rows + row) * own.columns + column,
                                     count, column_sums);
      }
      advance(rule, own.column_values<T>() + matrix * own.columns + column, column_sums, count,
              own.rows);
    }
    for (int64_t row = 0; own.of_rows && row < own.rows; ++row) {
      T& statistic = own.row_values<T>()[matrix * own.rows + row];
      statistic = rule.advanced(statistic, T(row_sums[row] / own.columns));
    }
  }

  // Takes `blocks` times `rows` rows from `first_row` on, and advances their statistics. Each block
  // has its own sums for the columns, behind which a vector may be stored. With kAdds, there is one
  // block, whose sums go on.
  template <bool kAdds, class T, class Size, class OtherSize>
  void sum_short_rows(const Statistics<T>& rule, const Slot& slot, int64_t first_row,
                      int64_t blocks, Size rows, OtherSize columns, T* column_sums) const {
    using V = Vector<T, 16>;
    T squares[kSquares + V::kLanes], row_sums[kSquares];
    std::fill_n(squares, blocks * rows * columns + V::kLanes, T(0));
    add_squares(rule, slot, first_row * columns, blocks * rows * columns, squares);
    for (int64_t block = 0; block < blocks; ++block) {
      const T* own = squares + block * rows * columns;
      for (int64_t column = 0; column < columns; column += V::kLanes) {
        V sum = V::load(own + column);
        if (kAdds) sum = V::load(column_sums + column) + sum;
        for (int64_t row = 1; row < rows; ++row) sum = sum + V::load(own + row * columns + column);
        sum.store(column_sums + block * columns + column);
      }
    }
    const int64_t body = columns & -kBlock;
    for (int64_t row = 0; row < blocks * rows; ++row) {
      const T* own = squares + row * columns;
      const T tail = body < columns ? sum_as_a_pass_would(own + body, columns - body) : 0;
      row_sums[row] = body == 0 ? tail : (double(sum_as_a_pass_would(own, body)) + tail) / columns;
    }
    T* statistics = workload_.statistics[slot.number].row_values<T>() + first_row;
    advance(rule, statistics, row_sums, blocks * rows, body == 0 ? int64_t{columns} : 1);
  }

  // In the order of `fold` in isa/loops.cpp. `count` is below kBlock, or a multiple of it.
  template <class T>
  TORCHOPS_INLINE static T sum_as_a_pass_would(const T* values, int64_t count) {
    if (count <= 3)
      return count == 1 ? values[0] : (count == 3 ? values[0] + values[2] : values[0]) + values[1];
    const auto sums = tree<Vector<T, 16>::kLanes>(values, count).raw;
    if constexpr (sizeof(T) == 8)
      return sums[0] + sums[1];
    else
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  // The sum of the vectors that start at multiples of kStride.
  template <int kStride, class T, class V = Vector<T, 16>>
  TORCHOPS_INLINE static V tree(const T* values, int64_t count) {
    if constexpr (kStride == kBlock) {
      V sum = V::load(values);
      if (count < V::kLanes) return select(V::lane_numbers() < V(T(count)), sum, V(0));
      for (int64_t i = kBlock; i < count; i += kBlock) sum = sum + V::load(values + i);
      return sum;
    } else {
      const V first = tree<2 * kStride>(values, count);
      return count > kStride ? first + tree<2 * kStride>(values + kStride, count - kStride) : first;
    }
  }

  // By sums over `length` squares each.
  template <class T>
  static void advance(const Statistics<T> rule, T* statistics, const T* sums, int64_t count,
                      std::type_identity_t<T> length) {
    using V = Vector<T, 16>;
    int64_t i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) {
      rule.advanced(V::load(statistics + i), V::load(sums + i) / V(length)).store(statistics + i);
    }
    for (; i < count; ++i) statistics[i] = rule.advanced(statistics[i], sums[i] / length);
  }

  // Adds the squares of consecutive gradients to `sums`, and returns their own sum.
  template <class T>
  double add_squares(const Statistics<T>& rule, const Slot& slot, int64_t first, int64_t count,
                     T* sums) const {
    const Walk* walk = slot.walk < 0 ? nullptr : &workload_.walks[slot.walk];
    const bool is_strided = walk && contains(walk->strided, kGrad);
    const int64_t most = is_strided ? Staging::capacity(slot.format, kRoleSet<kGrad>) : count;
    Slot piece;
    piece.format.dtypes[kWeight] = slot.format.is_double() ? DType::kFloat64 : DType::kFloat32;
    piece.format.dtypes[kGrad] = slot.format.dtypes[kGrad];
    Chunk chunk{};
    for (int64_t done = 0; done < count; done += chunk.count) {
      chunk.count = std::min(most, count - done);
      piece.data[kWeight] = reinterpret_cast<char*>(sums + done);
      piece.data[kGrad] = slot.data[kGrad] + (first + done) * size_of(slot.format.dtypes[kGrad]);
      Staging staging(slot, walk, kRoleSet<kGrad>, first + done, chunk.count);
      if (is_strided) {
        staging.gather(kRoleSet<kGrad>);
        piece.data[kGrad] = staging.buffer(kGrad);
      }
      pass_.run(RowSquares<T>{rule.unscale}, piece, 1, chunk);
    }
    return chunk.sums[0];
  }

  // Of tall matrices.
  template <class T>
  void finish(const Statistics<T>& rule, const Chunk& chunk) const {
    const int number = workload_.slots[chunk.slot].number;
    const Factors &own = workload_.statistics[number], &made = factors_[number];
    const int64_t bands = bands_of(own), end = chunk.begin + chunk.count / matrix_work(own);
    for (int64_t matrix = chunk.begin; matrix < end; ++matrix) {
      const T* sums = reinterpret_cast<T*>(band_sums_[chunk.slot]) + matrix * bands * own.columns;
      for (int64_t column = 0; column < own.columns; ++column) {
        double sum = 0;
        for (int64_t band = 0; band < bands; ++band) sum += sums[band * own.columns + column];
        const int64_t at = matrix * own.columns + column;
        T& statistic = own.column_values<T>()[at];
        statistic = rule.advanced(statistic, T(sum / own.rows));
        made.column_values<T>()[at] = rule.column_factor(statistic);
      }
      const T* rows = own.row_values<T>() + matrix * own.rows;
      const T mean = std::accumulate(rows, rows + own.rows, 0.0) / own.rows;
      if (made.means) reinterpret_cast<T*>(made.means)[matrix] = mean;
      for (int64_t row = 0; made.has_row_factors && row < own.rows; ++row) {
        made.row_values<T>()[matrix * own.rows + row] = rule.row_factor(rows[row], mean);
      }
    }
  }

  const Workload& workload_;
  const Pass& pass_;
  std::vector<Factors> factors_;
  std::vector<char*> band_sums_;
  std::vector<std::unique_ptr<char[]>> rooms_;
  std::vector<Chunk> bands_, matrices_;
};

}  // namespace
}  // namespace torchops::cpu
