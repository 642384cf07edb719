// The I/O engine and the swap queue. Paths are bytes, as os.fsencode makes them.
#include <pybind11/stl.h>

#include <map>
#include <type_traits>

#include "ops/io/engine.h"
#include "ops/swap/queue.h"
#include "registration/python/bindings.h"
#include "registration/python/gil.h"
#include "registration/swap_schemas.h"

namespace torchops {
namespace {

namespace py = pybind11;
using namespace py::literals;
using swap::BufferPtr;

py::object decoded(const std::string& text) {
  PyObject* result = PyUnicode_DecodeFSDefaultAndSize(text.data(), std::ssize(text));
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Runs no Python code, in which a pending Ctrl-C would replace a failure that is reported once.
[[noreturn]] void raise_os_error(const io::Failure& failure) {
  const py::object error =
      py::handle(PyExc_OSError)(failure.code, decoded(failure.message), decoded(failure.path));
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

// Runs `work` without the GIL, and turns io::Failure into OSError.
void run_blocking(const std::function<void()>& work) {
  try {
    const ReleasedGil released;
    work();
  } catch (const io::Failure& failure) {
    raise_os_error(failure);
  }
}

template <typename Work>
auto blocking_result(const Work& work) {
  std::invoke_result_t<Work> result;
  run_blocking([&] { result = work(); });
  return result;
}

// A request, and the Python object that owns its memory. However the last reference goes, by
// KeyboardInterrupt or at exit, the memory outlives the request.
struct OwnedRequest {
  io::RequestPtr request;
  py::object owner;

  ~OwnedRequest() {
    if (request && !request->birthplace().inherited()) request->wait();
  }
};

std::unique_ptr<OwnedRequest> submit(io::Engine& engine, bool write, uintptr_t address,
                                     int64_t size, py::object owner, const std::string& path,
                                     int64_t offset, bool validate, bool urgent,
                                     const std::string& name, int descriptor) {
  auto owned = std::make_unique<OwnedRequest>();
  owned->owner = std::move(owner);
  run_blocking([&] {
    owned->request =
        engine.submit({.direction = write ? io::Direction::kWrite : io::Direction::kRead,
                       .path = path,
                       .range = io::checked_range(offset, size),
                       .memory = reinterpret_cast<char*>(address),
                       .validate = validate,
                       .urgent = urgent,
                       .name = name,
                       .descriptor = descriptor});
  });
  return owned;
}

void wait_for(const std::vector<const OwnedRequest*>& requests) {
  run_blocking([&] {
    std::vector<io::Failure> failures;
    for (const OwnedRequest* owned : requests) {
      if (const auto& failure = owned->request->wait()) failures.push_back(*failure);
    }
    io::throw_first(failures);
  });
}

// The buffers handed out as locked tensors, by address. The GIL guards it.
auto& locked_buffers = *new std::map<uintptr_t, std::weak_ptr<io::HostBuffer>>;

std::pair<BufferPtr, int> new_locked_buffer(int64_t size) {
  // Only Python holds these buffers, so the deleter runs with the GIL.
  const BufferPtr buffer(new io::HostBuffer(size), [](io::HostBuffer* freed) {
    locked_buffers.erase(reinterpret_cast<uintptr_t>(freed->data()));
    delete freed;
  });
  buffer->pass_to_children();
  locked_buffers[reinterpret_cast<uintptr_t>(buffer->data())] = buffer;
  return {buffer, blocking_result([&] { return buffer->lock(); })};
}

bool unlock_buffer(uintptr_t address) {
  const auto entry = locked_buffers.extract(address);
  if (entry) entry.mapped().lock()->unlock();
  return !entry.empty();
}

bool in_locked_buffer(uintptr_t address) {
  auto entry = locked_buffers.upper_bound(address);
  if (entry == locked_buffers.begin()) return false;
  --entry;
  return address - entry->first < std::max<uintptr_t>(entry->second.lock()->size(), 1);
}

void bind_buffers(py::module_& module) {
  py::class_<io::HostBuffer, BufferPtr>(module, "HostBuffer", py::buffer_protocol())
      .def(py::init<int64_t>())
      .def_buffer([](io::HostBuffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()), buffer.size());
      });
  module.def("new_locked_buffer", &new_locked_buffer);
  module.def("unlock_buffer", &unlock_buffer);
  module.def("in_locked_buffer", &in_locked_buffer);
}

void bind_engine(py::module_& module) {
  py::class_<io::Settings>(module, "IoSettings").def(py::init<int64_t, int, bool, bool, int>());
  py::class_<OwnedRequest>(module, "IoRequest");
  py::class_<io::Engine, std::shared_ptr<io::Engine>>(module, "IoEngine")
      .def(py::init(&io::make_process_bound<io::Engine, const io::Settings&>))
      .def_property_readonly("inherited",
                             [](io::Engine& engine) { return engine.birthplace().inherited(); })
      .def("submit", &submit, "write"_a, "address"_a, "size"_a, "owner"_a, "path"_a, "offset"_a,
           "validate"_a = false, "urgent"_a = false, "name"_a = "", "descriptor"_a = -1)
      .def("drain", [](io::Engine& engine) { run_blocking([&] { engine.drain(); }); })
      .def("close", [](io::Engine& engine) { run_blocking([&] { engine.close(); }); });
  module.def("wait_for", &wait_for);
}

void bind_queue(py::module_& module) {
  using swap::Queue;
  using QueuePtr = std::shared_ptr<Queue>;
  py::class_<Queue, QueuePtr>(module, "SwapQueue")
      .def(py::init([](const io::Settings& settings, int64_t budget) {
        return io::make_process_bound<Queue>(settings, budget);
      }))
      .def_property_readonly("engine",
                             [](const QueuePtr& queue) {
                               return std::shared_ptr<io::Engine>(queue, &queue->engine());
                             })
      .def_property_readonly("used_bytes", &Queue::used_bytes)
      .def("settle",
           [](Queue& queue, const OwnedRequest& owned) {
             run_blocking([&] { queue.settle(*owned.request); });
           })
      .def("reserve",
           [](Queue& queue, int64_t size) {
             return blocking_result([&] { return queue.reserve(size); });
           })
      .def("write_snapshot",
           [](Queue& queue, const BufferPtr& snapshot, const std::string& path, int64_t offset) {
             run_blocking([&] { queue.write_snapshot(snapshot, path, offset); });
           })
      .def("prefetch",
           [](Queue& queue, const std::string& path, int64_t offset, int64_t size) {
             run_blocking([&] { queue.prefetch(path, io::checked_range(offset, size)); });
           })
      .def("take",
           [](Queue& queue, const std::string& path, int64_t offset, int64_t size) {
             const auto taken =
                 blocking_result([&] { return queue.take(path, io::checked_range(offset, size)); });
             return taken ? py::object(py::make_tuple(taken->buffer, taken->start)) : py::none();
           })
      .def("wait", [](Queue& queue) { run_blocking([&] { queue.wait(); }); })
      .def("close", [](Queue& queue) { run_blocking([&] { queue.close(); }); });
}

}  // namespace

void bind_swap(py::module_& module) {
  module.def("swap_schemas", &swap_schemas);
  bind_buffers(module);
  bind_engine(module);
  bind_queue(module);
}

}  // namespace torchops
