// The launches of one call, in order.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "ops/common/view.h"
#include "ops/cuda/bookkeeping.h"
#include "ops/cuda/gpu.h"
#include "ops/cuda/statistics.h"

namespace torchops::cuda {

class Launches {
 public:
  Launches(const Workload& workload, GroupInputs groups)
      : device_(workload.device_index),
        plan_(workload, groups[0].rule),
        job_count_(static_cast<int>(plan_.jobs.size())) {
    Payloads payloads(Upload<Gpu::kArgumentBytes>::kBytes);
    jobs_ = table<Job>(plan_.jobs, payloads);
    walks_ = table<Walk>(workload.walks, payloads);
    groups_ = table(groups, payloads);
    factors_ = table<Factors>(workload.statistics, payloads);
    upload_all(payloads);
  }

  // The memory of one pass.
  template <template <class> class Rule>
  struct Room {
    Prepared<Rule>* prepared;
    Sums* chunk_sums;  // for tensor_sums or global_norm
  };

  // Apart from pass(), so that a step can have all its memory before it changes anything.
  template <template <class> class Rule>
  Room<Rule> room_for() {
    return {scratch<Prepared<Rule>>(job_count_),
            scratch<Sums>(Rule<float>::kSums > 0 ? plan_.chunks() : 0)};
  }

  Array doubles(size_t count) { return {scratch<double>(count), DType::kFloat64}; }

  template <template <class> class Rule, class Reporter = NoReport>
  void pass(Room<Rule> room, Reporter report = {}) {
    for_each(Prepare<Rule, Reporter>{jobs_, groups_, report, room.prepared}, job_count_);
    if constexpr (!Converts<Rule<float>>) {
      pass_of_width<k16Bit>(room);
      pass_of_width<k32Bit>(room);
      pass_of_width<kMixed>(room);
      pass_of_width<k64Bit>(room);
    }
    if constexpr (Rule<float>::kWrites == 0 && Rule<float>::kReads == kRoleSet<kGrad>) {
      return;
    } else if constexpr (Rule<float>::kSums > 0 || HasFineCodes<Rule<float>> ||
                         Converts<Rule<float>>) {
      // Wider vectors would change the order of a sum, and Muon's time is in its products.
      pass_of_width<kEncoded>(room, kWidthCount);
    } else {
      pass_of_width<kEncoded>(room);
      pass_of_width<kSevenBytes>(room);
      if constexpr (Rule<float>::kReads & kStateRoles) pass_of_width<kSixBytes>(room);
    }
  }

  // Advances the statistics. Later passes read the factors that this makes of them.
  template <template <class> class Statistics>
  void make_factors(const Workload& workload) {
    std::vector<FactorJob> jobs;
    std::vector<Factors> factors(workload.statistics);
    int64_t blocks[kFactorWorkCount] = {};
    size_t bytes = 0;
    const auto lay_out = [&](char* room) {
      for (const Job& job : plan_.jobs) {
        const auto take = [&](int64_t count) {
          const size_t size = divide_up(count * (job.slot.format.is_double() ? 8 : 4), 8) * 8;
          return room ? std::exchange(room, room + size) : (bytes += size, nullptr);
        };
        FactorJob made{.statistics = workload.statistics[job.slot.number]};
        made.factors = factors[job.slot.number] = made.statistics.for_passes(take);
        if (made.statistics.is_tall()) made.band_sums = take(made.threads(kSumBands));
        if (room) jobs.push_back(made);
      }
    };
    lay_out(nullptr);  // only counts the bytes
    lay_out(scratch<char>(bytes + 1));
    for (FactorJob& job : jobs) {
      for (int work = 0; work < kFactorWorkCount; ++work) {
        job.first_blocks[work] = static_cast<int32_t>(blocks[work]);
        blocks[work] += divide_up(job.threads(FactorWork(work)), kThreads);
      }
    }
    if (std::ranges::max(blocks) > kMaxBlocks) {
      refuse("CUDA kernels", {"tensors"}, "at most 2^34 rows and columns in one call", "more");
    }
    auto* prepared = scratch<Prepared<Statistics>>(job_count_);
    Payloads payloads(Upload<Gpu::kArgumentBytes>::kBytes);
    const FactorJob* on_device = table<FactorJob>(jobs, payloads);
    factors_ = table<Factors>(factors, payloads);
    upload_all(payloads);
    for_each(Prepare<Statistics, NoReport>{jobs_, groups_, {}, prepared}, job_count_);
    const auto launch = [&]<FactorWork kWork>() {
      blockwise(FactorPass<Statistics, kWork>{jobs_, on_device, job_count_, walks_, prepared},
                static_cast<int>(blocks[kWork]));
    };
    launch.template operator()<kSumRows>();
    launch.template operator()<kSumBands>();
    launch.template operator()<kFinishColumns>();
    launch.template operator()<kFinishRows>();
  }

  void tensor_sums(const Sums* chunk_sums, Array sums) {
    blockwise(TensorSums{jobs_, chunk_sums, sums}, job_count_);
  }

  void global_norm(const Sums* chunk_sums, Scalar grad_scale, Array norm) {
    blockwise(GlobalNorm{chunk_sums, plan_.chunks(), grad_scale, norm}, 1);
  }

  double wait_and_read(Array one) { return device_.wait_and_read(static_cast<double*>(one.data)); }

 private:
  template <class Item>
  Item* scratch(size_t count) {
    return count == 0 ? nullptr : static_cast<Item*>(device_.allocate(count * sizeof(Item)));
  }

  template <class Row>
  const Row* table(std::span<const Row> rows, Payloads& payloads) {
    static_assert(std::is_trivially_copyable_v<Row> && sizeof(Row) % sizeof(uint32_t) == 0);
    Row* on_device = scratch<Row>(rows.size());
    payloads.add(on_device, rows.data(), rows.size(), sizeof(Row));
    return on_device;
  }

  void upload_all(const Payloads& payloads) {
    for (const Payload& payload : payloads.all()) {
      // A launch copies all of its arguments, used or not.
      const bool little = payload.bytes() <= Upload<kSmallArgumentBytes>::kBytes;
      little ? upload<kSmallArgumentBytes>(payload) : upload<Gpu::kArgumentBytes>(payload);
    }
  }

  template <int kArgumentBytes>
  void upload(const Payload& payload) {
    Blockwise<Upload<kArgumentBytes>> kernel;
    const size_t column_bytes = payload.columns.size() * sizeof(Column);
    kernel.task.first_field = column_bytes / sizeof(uint32_t);
    std::memcpy(kernel.task.words, payload.columns.data(), column_bytes);
    std::ranges::copy(payload.fields, kernel.task.words + kernel.task.first_field);
    device_.launch(kernel, static_cast<int>(payload.columns.size()));
  }

  template <Width kWidth, template <class> class Rule>
  void pass_of_width(Room<Rule> room, int end_width = kWidth + 1) {
    const int first = plan_.first_chunks[kWidth], end = plan_.first_chunks[end_width];
    blockwise(Pass<Rule, kWidth>{jobs_, job_count_, walks_, room.prepared, first, room.chunk_sums,
                                 factors_},
              end - first);
  }

  template <class Task>
  void for_each(const Task& task, int64_t count) {
    device_.launch(ForEach<Task>{task, count}, static_cast<int>(divide_up(count, kThreads)));
  }

  template <class Task>
  void blockwise(const Task& task, int blocks) {
    device_.launch(Blockwise<Task>{task}, blocks);
  }

  Gpu device_;
  const Plan plan_;
  const int job_count_;
  const Job* jobs_;
  const Walk* walks_;
  const StepInputs* groups_;
  const Factors* factors_;
};

}  // namespace torchops::cuda
