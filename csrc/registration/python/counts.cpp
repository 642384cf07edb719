// Finds the step counts that may have been set back. See torchops_ds/_state/counts.py, which
// judges them: this walk is here because it runs around every step.
#include <cmath>
#include <vector>

#include "registration/python/bindings.h"
#include "registration/python/inspector.h"

namespace torchops {
namespace {

class CountMarks {
 public:
  py::list renew(const py::dict& states, bool compare_versions) {
    std::vector<Mark> marks;
    marks.reserve(states.size());
    for (const auto& [param, entry] : states) {
      PyObject* count = PyDict_Check(entry.ptr()) ? PyDict_GetItem(entry.ptr(), step_.ptr()) : 0;
      if (count && inspector_.is_plain(count)) marks.push_back(mark_of(param, count));
    }
    py::list doubtful;
    for (size_t i = 0; i < marks_.size(); ++i) {
      const Mark& old = marks_[i];
      if (i < marks.size() && marks[i].param == old.param && marks[i].count.is(old.count)) {
        const bool is_edited = compare_versions && marks[i].version != old.version;
        if (marks[i].value > old.value || !(marks[i].value < old.value || is_edited)) continue;
      }
      doubtful.append(py::make_tuple(old.param, old.count, old.value, old.version));
    }
    marks_ = std::move(marks);
    return doubtful;
  }

  // After a step that has changed nothing but the counts' values.
  void read_again() {
    for (Mark& mark : marks_) {
      if (!std::isnan(mark.value)) mark.value = value_of(mark.count);
    }
  }

 private:
  struct Mark {
    uintptr_t param;  // its id, so that it is not kept alive
    py::object count;
    double value;  // NaN if the host would have to wait for it
    int64_t version;
  };

  double value_of(py::handle count) const {
    const auto seen = inspector_.try_look(count);
    const bool is_readable = seen && seen->device.device_type == kDLCPU &&
                             seen->type() == DType::kFloat32 && seen->numel() == 1 && seen->data;
    return is_readable ? *reinterpret_cast<const float*>(seen->address()) : NAN;
  }

  Mark mark_of(py::handle param, py::handle count) const {
    Mark mark{reinterpret_cast<uintptr_t>(param.ptr()), py::reinterpret_borrow<py::object>(count),
              value_of(count), 0};
    // An inference tensor has no version.
    if (PyObject* version = PyObject_GetAttr(count.ptr(), version_.ptr())) {
      mark.version = py::reinterpret_steal<py::int_>(version);
    } else {
      PyErr_Clear();
    }
    return mark;
  }

  const Inspector inspector_;
  const py::str step_ = interned("step"), version_ = interned("_version");
  std::vector<Mark> marks_;
};

}  // namespace

void bind_counts(py::module_& module) {
  py::class_<CountMarks>(module, "CountMarks")
      .def(py::init<>())
      .def("renew", &CountMarks::renew)
      .def("read_again", &CountMarks::read_again);
}

}  // namespace torchops
