// The launches of one call, in order, on a Device:
//
//   struct Device {
//     static constexpr int kArgumentBytes;      // the most that a kernel may have
//     explicit Device(int32_t index);
//     void* allocate(size_t bytes);             // lasts until this Device's launches have run
//     void launch(const Kernel&, int blocks);   // at least one, of kThreads threads each
//     double wait_and_read(const double*);
//   };
#pragma once

#include <algorithm>
#include <cstring>

#include "ops/cuda/bookkeeping.h"
#include "ops/cuda/pass.h"

namespace torchops::cuda {

template <class Device>
class Launches {
 public:
  Launches(const Batch& batch, GroupInputs groups)
      : plan_(batch),
        device_(batch.device_index),
        job_count_(static_cast<int>(plan_.jobs.size())),
        jobs_(upload<Job>(plan_.jobs)),
        walks_(upload<Walk>(batch.walks)),
        groups_(upload(groups)) {}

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

  template <class Item>
  const Item* upload(std::span<const Item> items) {
    static_assert(std::is_trivially_copyable_v<Item> && sizeof(Item) % sizeof(Word) == 0);
    const size_t words = items.size() * sizeof(Item) / sizeof(Word);
    Word* table = scratch<Word>(words);
    const auto* source = reinterpret_cast<const char*>(items.data());
    for (size_t done = 0; done < words;) {
      // A launch copies all of its arguments, used or not.
      const bool little = words - done <= size_t{Upload<kSmallArgumentBytes>::kWords};
      const auto send = little ? &Launches::upload_piece<kSmallArgumentBytes>
                               : &Launches::upload_piece<Device::kArgumentBytes>;
      done += (this->*send)(table + done, source + done * sizeof(Word), words - done);
    }
    return reinterpret_cast<const Item*>(table);
  }

  // Returns how many of the words it took.
  template <int kArgumentBytes>
  size_t upload_piece(Word* destination, const char* source, size_t words) {
    Upload<kArgumentBytes> piece{destination, {}};
    const size_t count = std::min(words, std::size(piece.words));
    std::memcpy(piece.words, source, count * sizeof(Word));
    for_each(piece, count);
    return count;
  }

  template <Width kWidth, template <class> class Rule>
  void pass_of_width(Room<Rule> room) {
    const int first = plan_.first_chunks[kWidth], end = plan_.first_chunks[kWidth + 1];
    blockwise(Pass<Rule, kWidth>{jobs_, job_count_, walks_, room.prepared, first, room.chunk_sums},
              end - first);
  }

  template <class Task>
  void for_each(const Task& task, int64_t count) {
    launch(ForEach<Task>{task, count}, static_cast<int>(divide_up(count, kThreads)));
  }

  template <class Task>
  void blockwise(const Task& task, int blocks) {
    launch(Blockwise<Task>{task}, blocks);
  }

  template <class Kernel>
  void launch(const Kernel& kernel, int blocks) {
    static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= Device::kArgumentBytes);
    if (blocks > 0) device_.launch(kernel, blocks);
  }

  const Plan plan_;
  Device device_;
  const int job_count_;
  const Job* const jobs_;
  const Walk* const walks_;
  const StepInputs* const groups_;
};

}  // namespace torchops::cuda
