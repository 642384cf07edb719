// Advances a factored rule's statistics, and makes its factors. See Note [Factored rules].
#pragma once

#include <memory>
#include <numeric>

#include "ops/cpu/pass.h"

namespace torchops::cpu {

template <template <class> class Statistics>
class FactorMaker {
 public:
  // Takes all the memory that it needs, and changes nothing yet.
  FactorMaker(const Workload& workload, const Pass& pass)
      : workload_(workload), pass_(pass), factors_(workload.statistics) {
    const auto room = [&](const Slot& slot, int64_t count) {
      rooms_.emplace_back(new char[count * (slot.format.is_double() ? 8 : 4)]);
      return rooms_.back().get();
    };
    for (size_t i = 0; i < workload.slots.size(); ++i) {
      const Slot& slot = workload.slots[i];
      Factors& own = factors_[i];
      if (own.of_rows) own.of_rows = room(slot, own.matrices * own.rows);
      own.of_columns = room(slot, own.matrices * own.columns);
      const int64_t bands = own.matrices * bands_of(own);
      band_sums_.push_back(room(slot, bands * own.columns));
      if (bands == 0) continue;
      tensors_.push_back({i, 0, own.matrices * own.rows + bands * own.columns});
      const int64_t at_once = std::max<int64_t>(1, kChunk / band_size(own));
      for (int64_t first = 0; first < bands; first += at_once) {
        bands_.push_back({i, first, std::min(at_once, bands - first) * band_size(own)});
      }
    }
  }

  // The factors, which last as long as this object.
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
    for_each_chunk(threads, tensors_,
                   in_its_real([&](const auto& rule, Chunk& chunk) { finish(rule, chunk.slot); }));
    return factors_;
  }

 private:
  // A band of so many rows has sums of its own for the columns, so threads change no order.
  static constexpr int64_t kBand = 128;

  static int64_t bands_of(const Factors& shape) { return (shape.rows + kBand - 1) / kBand; }
  static int64_t band_size(const Factors& shape) {
    return std::min(shape.rows, kBand) * shape.columns;
  }

  // A chunk begins with the number of a band, and counts elements.
  template <class T>
  void sum_bands(const Statistics<T>& rule, const Chunk& chunk) const {
    const Factors& own = workload_.statistics[chunk.slot];
    for (int64_t band = chunk.begin; band < chunk.begin + chunk.count / band_size(own); ++band) {
      T* column_sums = reinterpret_cast<T*>(band_sums_[chunk.slot]) + band * own.columns;
      std::fill_n(column_sums, own.columns, T(0));
      const int64_t top = band / bands_of(own) * own.rows, first = band % bands_of(own) * kBand;
      for (int64_t row = top + first; row < top + std::min(first + kBand, own.rows); ++row) {
        const double sum = add_squares(RowSquares<T>{rule.unscale}, workload_.slots[chunk.slot],
                                       row * own.columns, own.columns, column_sums);
        if (!own.of_rows) continue;
        T& statistic = own.row_values<T>()[row];
        statistic = rule.advanced(statistic, sum / own.columns);
      }
    }
  }

  // Adds each square of a row to its column's sum, and returns their own sum.
  template <class T>
  double add_squares(const RowSquares<T>& rule, const Slot& slot, int64_t first, int64_t count,
                     T* column_sums) const {
    Slot piece;
    piece.format.dtypes[kWeight] = slot.format.is_double() ? DType::kFloat64 : DType::kFloat32;
    piece.format.dtypes[kGrad] = slot.format.dtypes[kGrad];
    Chunk chunk{};
    for (int64_t done = 0; done < count; done += chunk.count) {
      chunk.count = std::min(kTile, count - done);
      piece.data[kWeight] = reinterpret_cast<char*>(column_sums + done);
      piece.data[kGrad] = slot.data[kGrad] + (first + done) * size_of(slot.format.dtypes[kGrad]);
      Staging staging(slot, slot.walk < 0 ? nullptr : &workload_.walks[slot.walk], first + done,
                      chunk.count);
      if (slot.walk >= 0) {
        staging.gather(kRoleSet<kGrad>);
        piece.data[kGrad] = staging.buffer(kGrad);
      }
      pass_.run(rule, piece, 1, chunk);
    }
    return chunk.sums[0];
  }

  template <class T>
  void finish(const Statistics<T>& rule, size_t slot) const {
    const Factors &own = workload_.statistics[slot], &made = factors_[slot];
    const int64_t bands = bands_of(own);
    for (int64_t matrix = 0; matrix < own.matrices; ++matrix) {
      const T* sums = reinterpret_cast<T*>(band_sums_[slot]) + matrix * bands * own.columns;
      for (int64_t column = 0; column < own.columns; ++column) {
        double sum = 0;
        for (int64_t band = 0; band < bands; ++band) sum += sums[band * own.columns + column];
        const int64_t at = matrix * own.columns + column;
        T& statistic = own.column_values<T>()[at];
        statistic = rule.advanced(statistic, sum / own.rows);
        made.column_values<T>()[at] = rule.column_factor(statistic);
      }
      if (!own.of_rows) continue;
      const T* rows = own.row_values<T>() + matrix * own.rows;
      const T mean = std::accumulate(rows, rows + own.rows, 0.0) / own.rows;
      for (int64_t row = 0; row < own.rows; ++row) {
        made.row_values<T>()[matrix * own.rows + row] = rule.row_factor(rows[row], mean);
      }
    }
  }

  const Workload& workload_;
  const Pass& pass_;
  std::vector<Factors> factors_;
  std::vector<char*> band_sums_;
  std::vector<std::unique_ptr<char[]>> rooms_;
  std::vector<Chunk> bands_, tensors_;
};

}  // namespace torchops::cpu
