// Walks an optimizer's groups and state for the arguments of `_packed_step_`. It refuses nothing:
// where that op cannot take the step, it says why, and the planner chooses the list ops. Which keys
// a state has is Python's knowledge, which it asks for. See Note [The packed step].
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "ops/common/encodings.h"
#include "ops/common/prefetch.h"
#include "ops/common/rules.h"
#include "ops/entries/layout.h"
#include "registration/python/bindings.h"
#include "registration/python/inspector.h"

namespace torchops {
namespace {

constexpr DType kFloats[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64};

struct Unusual {
  const char* reason;
};
struct LacksState {};

constexpr const char* kOddGroup = "a group has an unusual value";
constexpr const char* kOddTensor = "a tensor is of a subclass, a dtype or a layout that is unusual";
constexpr const char* kOddState = "a state is not laid out like its parameter";

void require(bool usual, const char* reason) {
  if (usual) return;
  PyErr_Clear();
  throw Unusual{reason};
}

bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

// Gives up on the packed call where it cannot look.
struct StrictInspector : Inspector {
  Seen look(py::handle tensor) const {
    const std::optional<Seen> seen = try_look(tensor);
    require(seen.has_value(), kOddTensor);
    return *seen;
  }
};

// Finds the buffer that an array lies in, and lists those that were needed.
class PackFinder {
 public:
  PackFinder(const StrictInspector& inspector, const py::list& packs) {
    for (const py::handle pack : packs) {
      const Seen seen = inspector.look(pack);
      known_.push_back({seen.address(), seen.address() + seen.numel(), pack});
    }
    std::ranges::sort(known_, {}, &Known::begin);
  }

  // An array that the user has put in the state is a buffer of its own.
  PackedArray place(py::handle tensor, const Seen& array) {
    const auto dtype = static_cast<int32_t>(array.type());
    require(array.type() != DType::kOther, kOddTensor);
    const auto next = std::ranges::upper_bound(known_, array.address(), {}, &Known::begin);
    if (next == known_.begin() || array.address() >= next[-1].end) {
      require(array.is_contiguous(), kOddState);
      return {add(tensor), dtype, 0};
    }
    Known& pack = next[-1];
    if (pack.index < 0) pack.index = add(pack.tensor);
    return {pack.index, dtype, static_cast<int64_t>(array.address() - pack.begin)};
  }

  py::list needed;

 private:
  struct Known {
    uintptr_t begin, end;
    py::handle tensor;
    int32_t index = -1;
  };

  int32_t add(py::handle tensor) {
    needed.append(tensor);
    return static_cast<int32_t>(needed.size()) - 1;
  }

  std::vector<Known> known_;
};

// Hashing a tensor runs Python, and the entries are mostly in the order of the parameters.
class StateCursor {
 public:
  explicit StateCursor(py::handle states) : states_(states) {
    require(PyDict_Check(states.ptr()), kOddState);
  }

  // Null if the entry is not the next one.
  py::object pass(py::handle param) {
    PyObject *key, *entry;
    Py_ssize_t next = position_;
    if (!PyDict_Next(states_.ptr(), &next, &key, &entry) || key != param.ptr()) return {};
    position_ = next;
    return py::reinterpret_borrow<py::object>(entry);
  }

 private:
  py::handle states_;
  Py_ssize_t position_ = 0;
};

// Null if it is missing.
py::object entry_of(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

py::object option(py::handle group, py::handle key) {
  py::object value = entry_of(group, key);
  require(bool(value), kOddGroup);
  return value;
}

double number(py::handle value, Range range) {
  require(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()), kOddGroup);
  const double found = PyFloat_AsDouble(value.ptr());
  require(range.contains(found) && !(found == -1 && PyErr_Occurred()), kOddGroup);
  return found;
}

template <class Row>
py::bytearray as_bytes(const std::vector<Row>& rows) {
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)};
}

// The list ops step one group after another, so they can take what one call cannot.
class SharingCheck {
 public:
  void add(const Seen& param, int32_t group) {
    if (param.numel() > 0) spans_.push_back({param.address(), param.end(), group});
  }

  void require_groups_apart() {
    std::ranges::sort(spans_, {}, &Span::begin);
    for (Span furthest{}; const Span& span : spans_) {
      require(span.begin >= furthest.end || span.group == furthest.group,
              "parameters of two groups may share memory");
      if (span.end > furthest.end) furthest = span;
    }
  }

 private:
  struct Span {
    uintptr_t begin, end;
    int32_t group;
  };
  std::vector<Span> spans_;
};

// The keys of a parameter's state. See StateKeys in torchops_ds/_step/packed.py.
struct StateKeys {
  std::vector<py::object> states, scales, outdated;
  py::object low_bits;                // null if there are neither masters nor extra bits
  DType converted_to = DType::kNone;  // Python converts a state in another float dtype

  StateKeys() = default;
  explicit StateKeys(py::handle given)
      : states(given.attr("states").cast<std::vector<py::object>>()),
        scales(given.attr("scales").cast<std::vector<py::object>>()),
        outdated(given.attr("outdated").cast<std::vector<py::object>>()) {
    if (py::object key = given.attr("low_bits"); !key.is_none()) low_bits = key;
    for (const DType dtype : kFloats) {
      if (py::str(name_of(dtype)).equal(py::object(given.attr("dtype")))) converted_to = dtype;
    }
  }

  size_t size() const { return 1 + states.size() + scales.size() + bool(low_bits); }
};

// What Python has said of a group. It holds while the group has the same values and place.
struct GroupFormat {
  std::vector<py::object> options;
  int32_t first_number = -1;
  std::array<StateKeys, std::size(kFloats)> keys;  // for a parameter of each dtype
  bool stochastic = false;
  std::vector<int32_t> streams;

  const StateKeys& keys_for(DType param) const {
    return keys[std::ranges::find(kFloats, param) - std::begin(kFloats)];
  }
};

// What a call does about them. See _C.pyi.
enum class Gradients { kNeeded, kMayLack, kIgnored };

// One for each optimizer and rule. See _C.pyi.
class Gatherer {
 public:
  Gatherer(int rule, std::vector<py::object> format_options)
      : declared_(declaration(rule)), format_options_(std::move(format_options)) {
    for (const Input& input : std::span(declared_.inputs, declared_.input_count())) {
      const std::string_view key = input.key ? input.key : input.name;
      const size_t bracket = key.find('[');
      keys_.push_back(
          {interned(key.substr(0, bracket)), bracket == key.npos ? -1 : key[bracket + 1] - '0'});
    }
  }

  py::object gather(py::handle groups, py::handle states, const py::list& packs,
                    py::handle describe, py::handle chosen, Gradients gradients) {
    try {
      return walk(groups, states, packs, describe, chosen, gradients);
    } catch (const Unusual& unusual) {
      return py::str(unusual.reason);
    } catch (const LacksState&) {
      return py::none();
    }
  }

 private:
  struct Key {
    py::str name;
    int position;  // within a pair, or -1
  };

  // A group that takes part in the call.
  struct Share {
    py::object params, indices;  // lists; without `indices` it is all of them
    const GroupFormat* format;
  };

  struct Member {
    py::object param, grad, state;
    bool stepped;
    int32_t share, number, index;
    const GroupFormat* format;
    std::optional<Seen> seen;  // of the parameter
    const StateKeys* keys = nullptr;
    py::handle step, low_bits, arrays[kMaxStates], scales[kMaxStates];
  };

  // So many have their objects on the way to the cache together. See Note [Fetching ahead].
  static constexpr size_t kMembersAtOnce = 16;

  void prefetch_tensor(py::handle object) const {
    if (object && inspector_.is_plain(object)) prefetch_metadata(object.ptr() + 1);
  }

  std::vector<Member> list_members(const std::vector<Share>& shares, py::handle states,
                                   Gradients gradients) const {
    StateCursor cursor(states);
    std::vector<Member> members;
    for (int32_t at = 0; at < std::ssize(shares); ++at) {
      const auto& [params, indices, format] = shares[at];
      PyObject* list = params.ptr();
      const Py_ssize_t count = PyList_GET_SIZE(indices ? indices.ptr() : list);
      if (members.empty()) members.reserve(indices ? count : PyDict_Size(states.ptr()));
      for (Py_ssize_t k = 0; k < count; ++k) {
        const Py_ssize_t i = indices ? PyLong_AsSsize_t(PyList_GET_ITEM(indices.ptr(), k)) : k;
        require(0 <= i && i < PyList_GET_SIZE(list), kOddGroup);
        if (i + 16 < PyList_GET_SIZE(list)) prefetch(PyList_GET_ITEM(list, i + 16));
        if (i + 8 < PyList_GET_SIZE(list)) prefetch_tensor(PyList_GET_ITEM(list, i + 8));
        auto param = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(list, i));
        py::object state = cursor.pass(param), grad = py::none();
        if (gradients != Gradients::kIgnored) grad = param.attr(grad_);
        const bool stepped = gradients == Gradients::kIgnored || !grad.is_none();
        if (!stepped && gradients == Gradients::kNeeded) continue;
        if (stepped && !state) state = entry_of(states, param);
        const auto index = static_cast<int32_t>(i);
        members.push_back({std::move(param), std::move(grad), std::move(state), stepped, at,
                           format->first_number + index, index, format});
      }
    }
    return members;
  }

  void find_arrays(std::span<Member> members) const {
    for (const Member& member : members) {
      if (!member.stepped) continue;
      require(inspector_.is_plain(member.param), kOddTensor);
      if (!member.state) throw LacksState{};
      require(PyDict_CheckExact(member.state.ptr()), kOddState);
      prefetch(reinterpret_cast<PyDictObject*>(member.state.ptr())->ma_keys, 3);
      prefetch_tensor(member.param);
    }
    for (Member& member : members) {
      if (!member.stepped) continue;
      const auto find = [&](py::handle name) {
        PyObject* array = PyDict_GetItem(member.state.ptr(), name.ptr());
        prefetch(array);
        return array;
      };
      member.seen = inspector_.look(member.param);
      require(is_floating(member.seen->type()), kOddTensor);
      const StateKeys& keys = *(member.keys = &member.format->keys_for(member.seen->type()));
      member.step = find(step_);
      std::ranges::transform(keys.states, member.arrays, find);
      std::ranges::transform(keys.scales, member.scales, find);
      if (keys.low_bits) member.low_bits = find(keys.low_bits);
    }
    for (const Member& member : members) {
      for (const py::handle tensor : {member.step, member.low_bits}) prefetch_tensor(tensor);
      for (const py::handle array : member.arrays) prefetch_tensor(array);
    }
  }

  py::object walk(py::handle groups, py::handle states, const py::list& all_packs,
                  py::handle describe, py::handle chosen, Gradients gradients) {
    require(PyList_CheckExact(groups.ptr()), kOddGroup);
    std::vector<PackedSettings> settings;
    std::vector<Share> shares;
    py::list scalars, params, grads;
    std::optional<double> max_grad_norm;
    formats_.resize(py::len(groups));
    int32_t first_number = 0;
    for (size_t at = 0, count = py::len(chosen.is_none() ? groups : chosen); at < count; ++at) {
      size_t number_of_group = at;
      py::object indices;
      if (!chosen.is_none()) {
        std::tie(number_of_group, first_number, indices) =
            chosen[py::int_(at)].cast<std::tuple<size_t, int32_t, py::list>>();
      }
      const py::object group = py::reinterpret_borrow<py::list>(groups)[number_of_group];
      require(PyDict_CheckExact(group.ptr()), kOddGroup);
      settings.push_back(read_settings(group, scalars));
      const py::object members = option(group, params_);
      require(PyList_CheckExact(members.ptr()), kOddGroup);
      GroupFormat& format = formats_.at(number_of_group);
      refresh_format(format, group, first_number, py::len(members), describe);
      shares.push_back({members, indices, &format});
      first_number += py::len(members);
      const py::object given = option(group, max_grad_norm_);
      const double limit = given.is_none() ? 0 : number(given, kBound);
      require(limit == max_grad_norm.value_or(limit), kOddGroup);
      max_grad_norm = limit;
    }

    PackFinder packs(inspector_, all_packs);
    SharingCheck sharing;
    std::vector<Member> members = list_members(shares, states, gradients);
    std::vector<PackedRow> layout;
    layout.reserve(members.size());
    std::optional<DLDevice> device;
    bool any_grad = false;
    for (size_t first = 0; first < members.size(); first += kMembersAtOnce) {
      const auto some =
          std::span(members).subspan(first, std::min(kMembersAtOnce, members.size() - first));
      find_arrays(some);
      for (const Member& member : some) {
        const bool stepped = member.stepped;
        const std::optional<Seen> seen = stepped ? member.seen : inspector_.try_look(member.param);
        if (!seen || !is_floating(seen->type())) continue;
        require(seen->device == device.value_or(seen->device), "parameters are on several devices");
        require(seen->device.device_type == kDLCPU || seen->device.device_type == kDLCUDA,
                "the device has no native kernels");
        device = seen->device;
        PackedRow row{.number = member.number};
        if (stepped) {
          require(member.grad.is_none() || inspector_.is_plain(member.grad), kOddTensor);
          any_grad = true;
          row.group = member.share;
          place_state(row, *seen, member, packs);
          if (shares.size() > 1) sharing.add(*seen, member.share);
        }
        params.append(member.param);
        grads.append(member.grad);
        layout.push_back(row);
      }
    }
    require(any_grad, "no parameter has a gradient");
    for (const py::handle scalar : scalars) {
      const Seen seen = inspector_.look(scalar);
      const DLDevice where = seen.device;
      if (shares.size() > 1) sharing.add(seen, -1);  // as for a learning rate that is learned
      require(where == *device || where.device_type == kDLCPU,
              "a hyperparameter is on another device");
    }
    sharing.require_groups_apart();
    return py::make_tuple(params, grads, packs.needed, as_bytes(layout), as_bytes(settings),
                          scalars);
  }

  PackedSettings read_settings(py::handle group, py::list& scalars) const {
    PackedSettings settings{.maximize = number(option(group, maximize_), kSwitch)};
    for (size_t i = 0; i < keys_.size(); ++i) {
      py::object value = option(group, keys_[i].name);
      if (keys_[i].position >= 0) {
        require((PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && py::len(value) == 2,
                kOddGroup);
        value = py::reinterpret_borrow<py::object>(
            PySequence_Fast_GET_ITEM(value.ptr(), keys_[i].position));
      }
      if (declared_.inputs[i].kind == Input::kScalar && inspector_.is_plain(value)) {
        const Seen seen = inspector_.look(value);
        require(seen.numel() == 1 && is_floating(seen.type()) && !is_16_bit(seen.type()),
                kOddGroup);
        scalars.append(value);
        settings.inputs[i] = NAN;
      } else {
        settings.inputs[i] = number(value, declared_.inputs[i].range);
      }
    }
    return settings;
  }

  // Python describes only values that cannot change in place, so their identities tell.
  void refresh_format(GroupFormat& known, py::handle group, int32_t first_number, size_t count,
                      py::handle describe) {
    const auto is_same = [&](py::handle key, py::handle value) {
      return entry_of(group, key).is(value);
    };
    if (known.first_number == first_number && known.streams.size() == count &&
        std::ranges::equal(format_options_, known.options, is_same)) {
      return;
    }
    GroupFormat fresh{.first_number = first_number};
    for (const py::handle key : format_options_) fresh.options.push_back(entry_of(group, key));
    const py::object described = describe(group, first_number);
    require(!described.is_none(), "the native kernels do not know a group's precision options");
    for (size_t i = 0; i < std::size(kFloats); ++i) {
      fresh.keys[i] = StateKeys(described.attr("keys")[name_of(kFloats[i])]);
      require(std::ssize(fresh.keys[i].states) == declared_.state_count() &&
                  fresh.keys[i].scales.size() <= fresh.keys[i].states.size(),
              kOddState);
    }
    fresh.stochastic = described.attr("stochastic").cast<bool>();
    fresh.streams = described.attr("streams").cast<std::vector<int32_t>>();
    known = std::move(fresh);
  }

  void place_state(PackedRow& row, const Seen& param, const Member& member,
                   PackFinder& packs) const {
    // With a `length` it is a vector, and otherwise like the parameter.
    const auto place = [&](py::handle tensor, int64_t length = -1) {
      if (!tensor || tensor.is_none()) throw LacksState{};
      const Seen array = inspector_.look(tensor);
      require(array.device == param.device, "a state is on another device than its parameter");
      require(length < 0 ? array.is_laid_out_like(param)
                         : array.numel() == length && array.is_contiguous(),
              kOddState);
      return packs.place(tensor, array);
    };
    const StateKeys& keys = *member.keys;
    row.step = place(member.step, 1);
    for (size_t i = 0; i < keys.states.size(); ++i) {
      row.states[i] = place(member.arrays[i]);
      const auto dtype = static_cast<DType>(row.states[i].dtype);
      if (keys.converted_to != DType::kNone && is_floating(dtype) && dtype != keys.converted_to) {
        throw LacksState{};
      }
    }
    for (size_t i = 0; i < keys.scales.size(); ++i) {
      row.scales[i] = place(member.scales[i], code_blocks(param.numel()));
    }
    if (keys.low_bits) row.master = place(member.low_bits);
    // The user may have assigned a state in another encoding, which Python then converts.
    if (static_cast<size_t>(PyDict_GET_SIZE(member.state.ptr())) != keys.size()) {
      for (const py::handle key : keys.outdated) {
        if (PyDict_GetItem(member.state.ptr(), key.ptr())) throw LacksState{};
      }
    }
    row.stochastic = member.format->stochastic;
    row.rounding_stream = member.format->streams.at(member.index);
  }

  const Declaration& declared_;
  const std::vector<py::object> format_options_;
  const StrictInspector inspector_;
  std::vector<Key> keys_;
  std::vector<GroupFormat> formats_;
  const py::str grad_ = interned("grad"), params_ = interned("params"), step_ = interned("step"),
                maximize_ = interned("maximize"), max_grad_norm_ = interned("max_grad_norm");
};

// A class whose `value` is `self.compute()`. Dynamo would trace a property, but it takes an
// attribute of a C type for plain data, which it reads anew in each call.
py::object computed_type() {
  static PyGetSetDef attributes[] = {
      {"value",
       [](PyObject* self, void*) { return PyObject_CallMethod(self, "compute", nullptr); }},
      {}};
  static PyType_Slot slots[] = {{Py_tp_getset, attributes}, {}};
  static PyType_Spec spec{"torchops_ds._C.Computed", sizeof(PyObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return py::reinterpret_steal<py::object>(PyType_FromSpec(&spec));
}

}  // namespace

void bind_gather(py::module_& module) {
  py::enum_<Gradients>(module, "Gradients")
      .value("NEEDED", Gradients::kNeeded)
      .value("MAY_LACK", Gradients::kMayLack)
      .value("IGNORED", Gradients::kIgnored);
  py::class_<Gatherer>(module, "Gatherer")
      .def(py::init<int, std::vector<py::object>>())
      .def("gather", &Gatherer::gather);
  module.attr("Computed") = computed_type();
}

}  // namespace torchops
