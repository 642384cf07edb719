// The launches of one call, in order.
#pragma once

#include <algorithm>
#include <cstring>

#include "ops/cuda/bookkeeping.h"
#include "ops/cuda/gpu.h"

namespace torchops::cuda {

class Launches {
 public:
  Launches(const Batch& batch, GroupInputs groups)
      : device_(batch.device_index), plan_(batch), job_count_(static_cast<int>(plan_.jobs.size())) {
    Payloads payloads(Upload<Gpu::kArgumentBytes>::kBytes);
    jobs_ = table<Job>(plan_.jobs, payloads);
    walks_ = table<Walk>(batch.walks, payloads);
    groups_ = table(groups, payloads);
    for (const Payload& payload : payloads.all()) {
      // A launch copies all of its arguments, used or not.
      const bool little = payload.bytes() <= Upload<kSmallArgumentBytes>::kBytes;
      little ? upload<kSmallArgumentBytes>(payload) : upload<Gpu::kArgumentBytes>(payload);
    }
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
    pass_of_width<k16Bit>(room);
    pass_of_width<k32Bit>(room);
    pass_of_width<kMixed>(room);
    pass_of_width<k64Bit>(room);
    if constexpr (Rule<float>::kReads == kRoleSet<kGrad>) {
      return;
    } else if constexpr (Rule<float>::kSums > 0 || HasFineCodes<Rule<float>>) {
      // Wider packs would change the order of a sum, and Muon's time is in its products.
      pass_of_width<kEncoded>(room, kWidthCount);
    } else {
      pass_of_width<kEncoded>(room);
      pass_of_width<kSevenBytes>(room);
      pass_of_width<kSixBytes>(room);
    }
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
    blockwise(Pass<Rule, kWidth>{jobs_, job_count_, walks_, room.prepared, first, room.chunk_sums},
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
};

}  // namespace torchops::cuda
