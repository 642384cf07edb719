// Walks an optimizer's groups and state for the arguments of `_packed_step_`. It refuses nothing:
// where that op cannot take the step, it says why, and the step goes by buckets. How a parameter
// is stored is Python's knowledge, which it asks for. See Note [The packed step].
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "ops/common/prefetch.h"
#include "ops/common/rules.h"
#include "ops/entries/layout.h"
#include "registration/python/bindings.h"
#include "registration/python/inspector.h"

namespace torchops {
namespace {

struct Unusual {
  std::string reason;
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
    std::ranges::sort(known_, {}, &Pack::begin);
  }

  // An array that the user has put in the state is a buffer of its own.
  PackedArray place(py::handle tensor, const Seen& array) {
    const auto dtype = static_cast<int32_t>(array.type());
    const auto next = std::ranges::upper_bound(known_, array.address(), {}, &Pack::begin);
    if (next == known_.begin() || array.address() >= next[-1].end) {
      require(array.is_contiguous(), kOddState);
      return {add(tensor), dtype, 0};
    }
    Pack& pack = next[-1];
    if (pack.index < 0) pack.index = add(pack.tensor);
    return {pack.index, dtype, static_cast<int64_t>(array.address() - pack.begin)};
  }

  py::list needed;

 private:
  struct Pack {
    uintptr_t begin, end;
    py::handle tensor;
    int32_t index = -1;
  };

  int32_t add(py::handle tensor) {
    needed.append(tensor);
    return static_cast<int32_t>(needed.size()) - 1;
  }

  std::vector<Pack> known_;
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

// The op checks its range. There a NaN would stand for a tensor.
double number(py::handle value) {
  require(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()), kOddGroup);
  const double found = PyFloat_AsDouble(value.ptr());
  require(!std::isnan(found) && !(found == -1 && PyErr_Occurred()), kOddGroup);
  return found;
}

template <class Row>
py::bytearray as_bytes(const std::vector<Row>& rows) {
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)};
}

// A Format of torchops_ds/_operands.py.
struct StoredAs {
  struct Array {
    py::object key;
    DType dtype;
    int64_t block;                              // 1 for an array that is like its parameter
    std::optional<std::vector<int64_t>> shape;  // of a step count or a statistic
  };

  Codecs codecs;
  std::vector<Array> arrays;
  std::vector<py::object> outdated_keys;
  bool is_row_major = false;

  // See _C.pyi.
  StoredAs(const std::vector<std::string>& names, bool stochastic,
           const std::vector<std::tuple<py::object, py::object, int64_t,
                                        std::optional<std::vector<int64_t>>>>& given,
           std::vector<py::object> outdated)
      : outdated_keys(std::move(outdated)) {
    if (names.size() > 1 + kMaxStates || given.size() > kMaxArrays)
      throw py::value_error("too many arrays");
    for (size_t i = 0; i < names.size(); ++i) {
      const auto codec = Codec(std::ranges::find(kCodecNames, names[i]) - std::begin(kCodecNames));
      (i == 0 ? codecs.weight : codecs.states[i - 1]) = codec;
    }
    if (stochastic) codecs.stochastic = Stochastic::kAll16Bit;
    const StrictInspector inspector;
    for (const auto& [key, example, block, shape] : given) {
      arrays.push_back({key, inspector.look(example).type(), block, shape});
      is_row_major |= block > 1;
    }
  }
};

// What Python has said of a parameter. It holds while that has the same dtype, shape and sharding.
struct Known {
  DType dtype = DType::kNone;
  std::vector<int64_t> shape;
  py::object spec;  // of a DTensor
  std::shared_ptr<const StoredAs> format;
  uint64_t rounding_key = 0;
  int32_t sharding = 0;
};

// Those of a group's parameters. They hold while the group has the same options and place.
struct KnownGroup {
  std::vector<py::object> options;
  int32_t first_number = -1;
  std::vector<Known> params;
};

// One for each optimizer and kernel. See _C.pyi.
class Gatherer {
 public:
  Gatherer(const std::string& rule, std::vector<py::object> format_options)
      : declared_(declaration(rule_named(rule))), format_options_(std::move(format_options)) {
    for (const Input& input : std::span(declared_.inputs, declared_.input_count())) {
      const std::string_view key = input.key ? input.key : input.name;
      const size_t bracket = key.find('[');
      keys_.push_back(
          {interned(key.substr(0, bracket)), bracket == key.npos ? -1 : key[bracket + 1] - '0'});
    }
    for (GroupKey& key : keys_) {
      for (const GroupKey& other : keys_) key.length += key.name.is(other.name);
    }
  }

  py::object gather(py::handle groups, py::handle states, const py::list& packs,
                    py::handle describe, py::handle read_inputs, py::handle chosen,
                    bool with_grads) {
    try {
      return walk(groups, states, packs, describe, read_inputs, chosen, with_grads);
    } catch (const Unusual& unusual) {
      return py::str(unusual.reason);
    } catch (const LacksState&) {
      return py::none();
    }
  }

 private:
  struct GroupKey {
    py::str name;
    int position;  // within a tuple, or -1
    int length = 0;
  };

  // A group that takes part in the call.
  struct Share {
    py::object group, params, indices;  // without `indices` it is all of its parameters
    KnownGroup* known;
  };

  // A parameter on its way to a row.
  struct Entry {
    py::object param, grad, state;  // of a DTensor, the first two are this rank's shards
    py::object dtensor, spec;
    int32_t share, index;
    Known* known;
    std::optional<Seen> seen;  // of the parameter
    py::handle arrays[kMaxArrays];
  };

  // So many have their objects on the way to the cache together. See Note [Fetching ahead].
  static constexpr size_t kEntriesAtOnce = 16;

  void prefetch_tensor(py::handle object) const {
    if (object && inspector_.is_plain(object)) prefetch_metadata(object.ptr() + 1);
  }

  py::object spec_of(py::handle dtensor) const {
    require(is_dtensor(dtensor), kOddTensor);
    return dtensor.attr(spec_);
  }

  // By name, as importing DTensor would slow every other user's start.
  static bool is_dtensor(py::handle object) {
    return std::string_view(Py_TYPE(object.ptr())->tp_name) == "DTensor";
  }

  py::object shard_like(py::handle spec, py::handle grad) const {
    const py::object own = spec_of(grad);
    require(own.is(spec) || own.attr(placements_).equal(spec.attr(placements_)),
            "a gradient is not sharded like its parameter");
    return grad.attr(local_);
  }

  std::vector<Entry> list_entries(const std::vector<Share>& shares, py::handle states,
                                  bool with_grads) const {
    StateCursor cursor(states);
    std::vector<Entry> entries;
    for (int32_t at = 0; at < std::ssize(shares); ++at) {
      const auto& [group, params, indices, known] = shares[at];
      PyObject* list = params.ptr();
      const Py_ssize_t count = PyList_GET_SIZE(indices ? indices.ptr() : list);
      if (entries.empty()) entries.reserve(indices ? count : PyDict_Size(states.ptr()));
      for (Py_ssize_t k = 0; k < count; ++k) {
        const Py_ssize_t i = indices ? PyLong_AsSsize_t(PyList_GET_ITEM(indices.ptr(), k)) : k;
        require(0 <= i && i < std::min(PyList_GET_SIZE(list), std::ssize(known->params)),
                kOddGroup);
        if (i + 16 < PyList_GET_SIZE(list)) prefetch(PyList_GET_ITEM(list, i + 16));
        if (i + 8 < PyList_GET_SIZE(list)) prefetch_tensor(PyList_GET_ITEM(list, i + 8));
        auto param = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(list, i));
        py::object state = cursor.pass(param), grad;
        if (with_grads && (grad = param.attr(grad_)).is_none()) continue;
        py::object dtensor, spec;
        if (!inspector_.is_plain(param)) {
          spec = spec_of(dtensor = param);
          param = dtensor.attr(local_);
          if (grad) grad = shard_like(spec, grad);
        }
        require(inspector_.is_plain(param) && (!grad || inspector_.is_plain(grad)), kOddTensor);
        if (!state && !(state = entry_of(states, dtensor ? dtensor : param))) throw LacksState{};
        require(PyDict_Check(state.ptr()), kOddState);
        entries.push_back({std::move(param), std::move(grad), std::move(state), std::move(dtensor),
                           std::move(spec), at, static_cast<int32_t>(i), &known->params[i]});
      }
    }
    return entries;
  }

  // Looks at the parameters, and asks Python about those that are new or have changed.
  void look_at_params(std::span<Entry> entries, const std::vector<Share>& shares,
                      py::handle describe) const {
    bool has_asked = false;
    for (Entry& entry : entries) {
      prefetch(reinterpret_cast<PyDictObject*>(entry.state.ptr())->ma_keys, 3);
      const Seen& seen = *(entry.seen = inspector_.look(entry.param));
      require(is_floating(seen.type()), kOddTensor);
      const Known& known = *entry.known;
      if (known.dtype == seen.type() && seen.has_shape(known.shape) && known.spec.is(entry.spec))
        continue;
      Known now{seen.type(), {seen.shape, seen.shape + seen.ndim}, entry.spec};
      const Share& share = shares[entry.share];
      const py::object answer = describe(share.group, entry.index, share.known->first_number);
      if (py::isinstance<py::str>(answer)) throw Unusual{answer.cast<std::string>()};
      std::tie(now.format, now.rounding_key, now.sharding) =
          answer.cast<std::tuple<std::shared_ptr<StoredAs>, uint64_t, int32_t>>();
      *entry.known = now;
      has_asked = true;
    }
    if (has_asked) look_at_params(entries, shares, describe);  // Python code has run
  }

  void find_arrays(std::span<Entry> entries) const {
    for (Entry& entry : entries) {
      for (int i = 0; const StoredAs::Array& array : entry.known->format->arrays) {
        prefetch((entry.arrays[i++] = PyDict_GetItem(entry.state.ptr(), array.key.ptr())).ptr());
      }
    }
    for (Entry& entry : entries) {
      for (py::handle& array : entry.arrays) {
        // The DTensor keeps its shard alive.
        if (entry.dtensor && array && is_dtensor(array)) array = py::object(array.attr(local_));
        prefetch_tensor(array);
      }
    }
  }

  py::object walk(py::handle groups, py::handle states, const py::list& all_packs,
                  py::handle describe, py::handle read_inputs, py::handle chosen, bool with_grads) {
    require(PyList_CheckExact(groups.ptr()), kOddGroup);
    std::vector<PackedSettings> settings;
    std::vector<Share> shares;
    py::list scalars, params, grads, dtensors, shardings;
    std::optional<double> max_grad_norm;
    known_.resize(py::len(groups));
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
      settings.push_back(read_settings(group, read_inputs, scalars));
      const py::object members = option(group, params_);
      require(PyList_CheckExact(members.ptr()), kOddGroup);
      KnownGroup& known = known_.at(number_of_group);
      forget_if_changed(known, group, first_number, py::len(members));
      shares.push_back({group, members, indices, &known});
      first_number += py::len(members);
      const py::object given = option(group, max_grad_norm_);
      const double limit = given.is_none() ? 0 : number(given);
      require(limit >= 0 && limit == max_grad_norm.value_or(limit), kOddGroup);
      max_grad_norm = limit;
    }

    PackFinder packs(inspector_, all_packs);
    std::vector<Entry> entries = list_entries(shares, states, with_grads);
    require(!entries.empty(), "no parameter has a gradient");
    std::vector<PackedRow> layout;
    layout.reserve(entries.size());
    std::optional<DLDevice> device;
    for (size_t first = 0; first < entries.size(); first += kEntriesAtOnce) {
      const auto some =
          std::span(entries).subspan(first, std::min(kEntriesAtOnce, entries.size() - first));
      look_at_params(some, shares, describe);
      find_arrays(some);
      for (const Entry& entry : some) {
        const Seen& seen = *entry.seen;
        require(seen.device == device.value_or(seen.device), "parameters are on several devices");
        device = seen.device;
        const int32_t number = shares[entry.share].known->first_number + entry.index;
        place_state(layout.emplace_back(PackedRow{entry.share, number}), entry, packs);
        params.append(entry.param);
        if (with_grads) grads.append(entry.grad);
        if (entry.dtensor) dtensors.append(entry.dtensor);
        shardings.append(entry.known->sharding);
      }
    }
    return py::make_tuple(params, grads, packs.needed, as_bytes(layout), as_bytes(settings),
                          scalars, dtensors, shardings);
  }

  PackedSettings read_settings(py::handle group, py::handle read_inputs, py::list& scalars) const {
    PackedSettings settings{.maximize = number(option(group, maximize_))};
    const py::object inputs = read_inputs.is_none() ? py::object() : read_inputs(group);
    for (size_t i = 0; i < keys_.size(); ++i) {
      py::object value = inputs ? inputs[py::int_(i)] : option(group, keys_[i].name);
      if (!inputs && keys_[i].position >= 0) {
        require((PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) &&
                    std::cmp_equal(py::len(value), keys_[i].length),
                kOddGroup);
        value = py::reinterpret_borrow<py::object>(
            PySequence_Fast_GET_ITEM(value.ptr(), keys_[i].position));
      }
      if (declared_.inputs[i].kind == Input::kScalar && inspector_.is_plain(value)) {
        scalars.append(value);
        settings.inputs[i] = NAN;
      } else {
        settings.inputs[i] = number(value);
      }
    }
    return settings;
  }

  // Python describes only values that cannot change in place, so their identities tell.
  void forget_if_changed(KnownGroup& known, py::handle group, int32_t first_number, size_t count) {
    const auto is_same = [&](py::handle key, py::handle value) {
      return entry_of(group, key).is(value);
    };
    if (known.first_number == first_number && known.params.size() == count &&
        std::ranges::equal(format_options_, known.options, is_same)) {
      return;
    }
    known = {.first_number = first_number, .params = std::vector<Known>(count)};
    for (const py::handle key : format_options_) known.options.push_back(entry_of(group, key));
  }

  // This is Format.find. Whatever is missing or outdated, Python makes or converts.
  void place_state(PackedRow& row, const Entry& entry, PackFinder& packs) const {
    const StoredAs& format = *entry.known->format;
    const Seen& param = *entry.seen;
    for (size_t i = 0; i < format.arrays.size(); ++i) {
      const auto& [key, dtype, block, shape] = format.arrays[i];
      if (!entry.arrays[i] || entry.arrays[i].is_none()) throw LacksState{};
      const Seen array = inspector_.look(entry.arrays[i]);
      if (array.type() != dtype) throw LacksState{};
      require(array.device == param.device, "a state is on another device than its parameter");
      const bool is_like_param = !shape && block == 1;
      const bool has_size =
          is_like_param    ? array.has_shape(entry.known->shape)
          : shape && i > 0 ? array.has_shape(*shape)
                           : array.numel() == (shape ? 1 : (param.numel() + block - 1) / block);
      // See Note [Element order].
      const bool follows_param = is_like_param && !format.is_row_major;
      require(has_size && (follows_param ? array.is_laid_out_like(param) : array.is_contiguous()),
              kOddState);
      row.arrays[i] = packs.place(entry.arrays[i], array);
    }
    if (static_cast<size_t>(PyDict_GET_SIZE(entry.state.ptr())) != format.arrays.size()) {
      for (const py::handle key : format.outdated_keys) {
        if (PyDict_GetItem(entry.state.ptr(), key.ptr())) throw LacksState{};
      }
    }
    row.codecs = format.codecs;
    row.rounding_key = entry.known->rounding_key;
  }

  const Declaration& declared_;
  const std::vector<py::object> format_options_;
  const StrictInspector inspector_;
  std::vector<GroupKey> keys_;
  std::vector<KnownGroup> known_;
  const py::str local_ = interned("_local_tensor"), spec_ = interned("_spec"),
                placements_ = interned("placements");
  const py::str grad_ = interned("grad"), params_ = interned("params"),
                maximize_ = interned("maximize"), max_grad_norm_ = interned("max_grad_norm");
};

}  // namespace

void bind_gather(py::module_& module) {
  py::class_<StoredAs, std::shared_ptr<StoredAs>>(module, "StoredAs")
      .def(py::init<std::vector<std::string>, bool,
                    std::vector<std::tuple<py::object, py::object, int64_t,
                                           std::optional<std::vector<int64_t>>>>,
                    std::vector<py::object>>());
  py::class_<Gatherer>(module, "Gatherer")
      .def(py::init<std::string, std::vector<py::object>>())
      .def("gather", &Gatherer::gather);
}

}  // namespace torchops
