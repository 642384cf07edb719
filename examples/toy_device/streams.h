// Streams whose work is done as late as the rules allow: when something waits for it. So code
// that lacks a wait gets wrong values every time, where a real device would give them now and then.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <deque>
#include <functional>
#include <mutex>

#include "allocators.h"

namespace toy {

class Streams {
 public:
  // A point in a stream: what an event holds.
  struct Mark {
    c10::StreamId stream;
    int64_t count;
  };

  c10::StreamId add() {
    const std::scoped_lock lock(mutex_);
    queues_.emplace_back();
    return static_cast<c10::StreamId>(queues_.size()) - 1;
  }

  void enqueue(c10::StreamId stream, std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queues_[stream].waiting.push_back(std::move(work));
  }

  Mark end_of(c10::StreamId stream) {
    const std::scoped_lock lock(mutex_);
    return {stream, queues_[stream].done + static_cast<int64_t>(queues_[stream].waiting.size())};
  }

  bool has_reached(Mark mark) {
    const std::scoped_lock lock(mutex_);
    return queues_[mark.stream].done >= mark.count;
  }

  void run_to(Mark mark) {
    // Freeing their tensors may take the GIL, so it waits until the outermost call has unlocked.
    static thread_local Work* of_outermost_call = nullptr;
    Work finished;
    Work*& keeper = of_outermost_call;
    const auto restore = c10::make_scope_exit([&keeper, was = keeper] { keeper = was; });
    keeper = keeper ? keeper : &finished;
    const std::scoped_lock lock(mutex_);
    for (Queue& queue = queues_[mark.stream]; queue.done < mark.count; ++queue.done) {
      keeper->push_back(std::move(queue.waiting.front()));
      queue.waiting.pop_front();
      keeper->back()();
    }
  }

  void finish(c10::StreamId stream) { run_to(end_of(stream)); }

  void finish_all() {
    for (size_t stream = 0; stream < count(); ++stream) finish(stream);
  }

 private:
  using Work = std::deque<std::function<void()>>;

  size_t count() {
    const std::scoped_lock lock(mutex_);
    return queues_.size();
  }

  struct Queue {
    Work waiting;
    int64_t done = 0;
  };

  std::recursive_mutex mutex_;
  std::deque<Queue> queues_{kDevices};  // each device has a default stream
};

inline Streams& streams = *new Streams;
inline thread_local c10::StreamId current_streams[kDevices] = {};

// Torch calls each device's default stream 0.
inline c10::StreamId queue_of(c10::Stream stream) {
  return stream.id() ? stream.id() : index_of(stream.device_index());
}

inline c10::Stream current_stream(c10::Device device) {
  const c10::DeviceIndex index = index_of(device.index());
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams[index]);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream numbered(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kType, index_of(device.index())}, id);
  }
  static Streams::Mark mark_of(void* event) { return *static_cast<Streams::Mark*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }
  void setDevice(c10::Device device) const override {
    has_context[current_device = index_of(device.index())] = true;
  }
  // A guard ends with this, which makes no context on CUDA either.
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  void synchronizeDevice(c10::DeviceIndex) const override { streams.finish_all(); }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return numbered(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return numbered(device, streams.add());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = current_stream(stream.device());
    current_streams[old.device_index()] = stream.id();
    return old;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    streams.finish(queue_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag) const override {
    destroyEvent(*event, index);
    *event = new Streams::Mark(streams.end_of(queue_of(stream)));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Streams::Mark*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) streams.enqueue(queue_of(stream), [mark = mark_of(event)] { streams.run_to(mark); });
  }
  bool queryEvent(void* event) const override {
    return !event || streams.has_reached(mark_of(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) streams.run_to(mark_of(event));
  }
};

}  // namespace toy
