// Advances a factored rule's statistics, and makes what is made ahead. See Note [Factored rules].
#pragma once

#include "ops/cuda/pass.h"

namespace torchops::cuda {

// The launches, in order.
enum FactorWork : int { kSumRows, kSumBands, kFinishColumns, kFinishRows, kFactorWorkCount };

// What those launches need of a Job.
struct FactorJob {
  // One thread adds up a column of a band of so many rows.
  static constexpr int64_t kBand = 256;

  Factors statistics, factors;
  char* band_sums;
  int32_t first_blocks[kFactorWorkCount];

  // How many threads share the sum of a line.
  TORCHOPS_INLINE static int team_for(int64_t length) { return length > kWarpSize ? kWarpSize : 1; }

  TORCHOPS_INLINE int64_t bands() const { return divide_up(statistics.rows, kBand); }

  TORCHOPS_INLINE int64_t threads(FactorWork work) const {
    const Factors& own = statistics;
    if (work == kSumBands) return own.matrices * bands() * own.columns;
    if (work != kSumRows && !own.is_tall()) return 0;  // nothing is made ahead
    if (work == kFinishColumns) return own.matrices * own.columns;
    if (!own.of_rows) return 0;
    return own.matrices *
           (work == kSumRows ? own.rows * team_for(own.columns) : team_for(own.rows));
  }
};

template <template <class> class Statistics, FactorWork kWork>
struct FactorPass {
  static constexpr bool kAddsUp = false;

  const Job* jobs;
  const FactorJob* factor_jobs;
  int job_count;
  const Walk* walks;
  const Prepared<Statistics>* prepared;

  __device__ void operator()(int block, int thread) const {
    const int found = last_at_or_before(
        job_count, block, [&](int job) { return factor_jobs[job].first_blocks[kWork]; });
    const FactorJob job = factor_jobs[found];
    const int64_t number = int64_t{block - job.first_blocks[kWork]} * kThreads + thread;
    if (prepared[found].skip || number >= job.threads(kWork)) return;  // a team leaves as one
    const Slot& slot = jobs[found].slot;
    const Grads grads{slot.data[kGrad], slot.format.dtypes[kGrad],
                      slot.walk < 0 ? nullptr : walks + slot.walk};
    slot.format.is_double() ? run<double>(prepared[found].in_double, job, grads, number)
                            : run<float>(prepared[found].in_float, job, grads, number);
  }

 private:
  struct Grads {
    const char* data;
    DType dtype;
    const Walk* walk;

    template <class T>
    __device__ T at(int64_t index) const {
      if (walk)
        index = walk->has_shared_offsets ? shared_offset(*walk, index) : walk->offset(kGrad, index);
      if (!is_16_bit(dtype)) return reinterpret_cast<const T*>(data)[index];
      return widen(dtype, Shorts<1>(reinterpret_cast<const uint16_t*>(data)[index])).lanes[0];
    }
  };

  // Every thread of the team gets the same sum.
  __device__ static double sum_of_team(double own, int team) {
    for (int distance = team / 2; distance > 0; distance /= 2) {
      own += __shfl_xor_sync(kWholeWarp, own, distance);
    }
    return own;
  }

  template <class T>
  __device__ static void run(const Statistics<T> rule, const FactorJob& job, const Grads& grads,
                             int64_t number) {
    const Factors& own = job.statistics;
    T* band_sums = reinterpret_cast<T*>(job.band_sums);
    // Floats add up a band's length at a time, and doubles the rest.
    const auto squares = [&](int64_t first, int64_t stride, int64_t count) {
      double total = 0;
      for (int64_t done = 0; done < count; done += FactorJob::kBand) {
        const int some = count - done < FactorJob::kBand ? count - done : FactorJob::kBand;
        T sum = 0;
        for (int i = 0; i < some; ++i) {
          const T grad = rule.unscale(grads.template at<T>(first + (done + i) * stride));
          sum += grad * grad;
        }
        total += sum;
      }
      return total;
    };
    if constexpr (kWork == kSumRows) {
      const int team = FactorJob::team_for(own.columns), member = number % team;
      const int64_t row = number / team, count = divide_up(own.columns - member, team);
      const double sum = sum_of_team(squares(row * own.columns + member, team, count), team);
      T& statistic = own.row_values<T>()[row];
      if (member == 0) statistic = rule.advanced(statistic, T(sum / own.columns));
    } else if constexpr (kWork == kSumBands) {
      const int64_t band = number / own.columns, first = band % job.bands() * FactorJob::kBand;
      const int64_t row = band / job.bands() * own.rows + first, left = own.rows - first;
      const T sum = squares(row * own.columns + number % own.columns, own.columns,
                            left < FactorJob::kBand ? left : FactorJob::kBand);
      if (own.is_tall()) {
        band_sums[number] = sum;
      } else {
        T& statistic = own.column_values<T>()[number];
        statistic = rule.advanced(statistic, sum / T(own.rows));
      }
    } else if constexpr (kWork == kFinishColumns) {
      const T* sums = band_sums + number / own.columns * job.bands() * own.columns;
      double sum = 0;
      for (int64_t band = 0; band < job.bands(); ++band) {
        sum += sums[band * own.columns + number % own.columns];
      }
      T& statistic = own.column_values<T>()[number];
      statistic = rule.advanced(statistic, T(sum / own.rows));
      job.factors.column_values<T>()[number] = rule.column_factor(statistic);
    } else {
      const int team = FactorJob::team_for(own.rows), member = number % team;
      const int64_t top = number / team * own.rows;
      const T* rows = own.row_values<T>() + top;
      double sum = 0;
      for (int64_t row = member; row < own.rows; row += team) sum += rows[row];
      const T mean = sum_of_team(sum, team) / own.rows;
      if (job.factors.means && member == 0)
        reinterpret_cast<T*>(job.factors.means)[number / team] = mean;
      for (int64_t row = member; job.factors.has_row_factors && row < own.rows; row += team) {
        job.factors.row_values<T>()[top + row] = rule.row_factor(rows[row], mean);
      }
    }
  }
};

}  // namespace torchops::cuda
