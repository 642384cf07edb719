// Walks an optimizer's groups and state for the arguments of `_packed_step_`. It refuses nothing:
// whatever is unusual is left to the list ops, and to the checks in Python that come with them.
// See Note [The packed step].
#undef TORCH_TARGET_VERSION  // DLPack is a stable ABI of its own, but torch's copy is fenced off
#include <ATen/dlpack.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <vector>

#include "ops/common/encodings.h"
#include "ops/common/prefetch.h"
#include "ops/common/rules.h"
#include "ops/entries/layout.h"
#include "registration/python/bindings.h"

namespace torchops {
namespace {

namespace py = pybind11;

struct Unusual {};
struct LacksState {};

void require(bool usual) {
  if (usual) return;
  PyErr_Clear();
  throw Unusual{};
}

py::str interned(std::string_view text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(std::string(text).c_str()));
}

bool operator==(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

// A tensor's metadata, which lasts until Python code runs.
struct Seen : DLTensor {
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }

  DType type() const {
    if (dtype.code == kDLBfloat) return DType::kBFloat16;
    if (dtype.code == kDLUInt && dtype.bits == 8) return DType::kByte;
    if (dtype.code == kDLInt && dtype.bits <= 16)
      return dtype.bits == 8 ? DType::kInt8 : DType::kInt16;
    if (dtype.code != kDLFloat) return DType::kOther;
    return dtype.bits == 32   ? DType::kFloat32
           : dtype.bits == 16 ? DType::kFloat16
                              : DType::kFloat64;
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < ndim; ++d) count *= shape[d];
    return count;
  }

  bool is_laid_out_like(const Seen& other) const {
    if (ndim != other.ndim) return false;
    for (int d = 0; d < ndim; ++d) {
      if (shape[d] != other.shape[d] || (shape[d] > 1 && strides[d] != other.strides[d])) {
        return false;
      }
    }
    return true;
  }

  bool is_contiguous() const {
    int64_t count = 1;
    for (int d = ndim - 1; d >= 0; count *= shape[d--]) {
      if (shape[d] > 1 && strides[d] != count) return false;
    }
    return true;
  }
};

// Looks at plain tensors, through the C interface that torch offers for DLPack.
class Inspector {
 public:
  Inspector() {
    const py::module_ torch = py::module_::import("torch");
    tensor_ = torch.attr("Tensor");
    parameter_ = torch.attr("nn").attr("Parameter");
    api_ = py::capsule(tensor_.attr("__dlpack_c_exchange_api__"));
    if (api_->header.version.major != DLPACK_MAJOR_VERSION) api_ = nullptr;
  }

  bool is_plain(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    return type.is(tensor_) || type.is(parameter_);
  }

  std::optional<Seen> try_look(py::handle tensor) const {
    Seen seen;
    if (!api_ || !is_plain(tensor)) return std::nullopt;
    if (api_->dltensor_from_py_object_no_sync(tensor.ptr(), &seen) == 0) return seen;
    PyErr_Clear();
    return std::nullopt;
  }

  Seen look(py::handle tensor) const {
    const std::optional<Seen> seen = try_look(tensor);
    require(seen.has_value());
    return *seen;
  }

 private:
  py::object tensor_, parameter_;
  const DLPackExchangeAPI* api_;
};

// Finds the buffer that an array lies in, and lists those that were needed.
class PackFinder {
 public:
  PackFinder(const Inspector& inspector, const py::list& packs) {
    for (const py::handle pack : packs) {
      const Seen seen = inspector.look(pack);
      known_.push_back({seen.address(), seen.address() + seen.numel(), pack});
    }
    std::ranges::sort(known_, {}, &Known::begin);
  }

  // An array that the user has put in the state is a buffer of its own.
  PackedArray place(py::handle tensor, const Seen& array) {
    const auto dtype = static_cast<int32_t>(array.type());
    require(array.type() != DType::kOther);
    const auto next = std::ranges::upper_bound(known_, array.address(), {}, &Known::begin);
    if (next == known_.begin() || array.address() >= next[-1].end) {
      require(array.is_contiguous());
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
  explicit StateCursor(py::handle states) : states_(states) { require(PyDict_Check(states.ptr())); }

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
  require(bool(value));
  return value;
}

double number(py::handle value, Range range) {
  require(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()));
  const double found = PyFloat_AsDouble(value.ptr());
  require(range.contains(found) && !(found == -1 && PyErr_Occurred()));
  return found;
}

bool is_on(py::handle group, py::handle key) { return number(option(group, key), kSwitch) != 0; }

template <class Row>
py::bytearray as_bytes(const std::vector<Row>& rows) {
  return {reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row)};
}

// A group's rounding_seed. See torchops_ds/optim/_seeds.py.
class Seed {
 public:
  explicit Seed(py::object value) : value_(std::move(value)) {
    if (PyUnicode_Check(value_.ptr())) {
      const auto text = value_.cast<std::string_view>();
      require(text.starts_with(kEach));
      streams_ = text.substr(kEach.size());
      require(!streams_.empty() && streams_.size() % kDigits == 0);
    } else if (!value_.is_none()) {
      require(PyLong_Check(value_.ptr()));
      shared_ = PyLong_AsUnsignedLongLongMask(value_.ptr());
    }
  }

  int32_t stream_of(int32_t index, int32_t number) const {
    if (streams_.empty()) return (shared_ * 1'000'003 + number) % (1u << 31);
    const char* first = streams_.data() + index * kDigits % streams_.size();
    int32_t stream = -1;
    require(std::from_chars(first, first + kDigits, stream, 16).ptr == first + kDigits &&
            stream >= 0);
    return stream;
  }

 private:
  static constexpr std::string_view kEach = "each:";
  static constexpr size_t kDigits = 8;

  py::object value_;  // keeps the text alive
  std::string_view streams_;
  uint64_t shared_ = 0;
};

// One for each rule, as it keeps the rule's names as Python strings.
class Gatherer {
 public:
  explicit Gatherer(int rule) : declared_(declaration(rule)) {
    for (const Input& input : std::span(declared_.inputs, declared_.input_count())) {
      const std::string_view key = input.key ? input.key : input.name;
      const size_t bracket = key.find('[');
      keys_.push_back(
          {interned(key.substr(0, bracket)), bracket == key.npos ? -1 : key[bracket + 1] - '0'});
    }
    for (const std::string name : std::span(declared_.states, declared_.state_count())) {
      states_.push_back(interned(name));
      codes_.push_back(interned(name + "_codes"));
      scales_.push_back(interned(name + "_scales"));
    }
    const py::module_ torch = py::module_::import("torch");
    dtypes_ = {{py::none(), DType::kNone},
               {torch.attr("int8"), DType::kInt8},
               {torch.attr("float32"), DType::kFloat32},
               {torch.attr("bfloat16"), DType::kBFloat16},
               {torch.attr("float16"), DType::kFloat16},
               {torch.attr("float64"), DType::kFloat64}};
  }

  // See _C.pyi.
  py::object gather(py::handle groups, py::handle states, const py::list& packs,
                    bool everyone) const {
    try {
      return walk(groups, states, packs, everyone);
    } catch (const Unusual&) {
      return py::none();
    } catch (const LacksState&) {
      return py::bool_(false);
    }
  }

 private:
  struct Key {
    py::str name;
    int position;  // within a pair, or -1
  };

  struct GroupOptions {
    py::object params;
    py::handle master_name;  // or that of the extra bits; null if there are neither
    DType state_dtype;       // kNone if it follows the parameter's
    bool has_codes, stochastic;
    Seed seed;

    // As state_dtype in torchops_ds/optim/_encoding.py.
    DType state_dtype_for(DType param) const {
      if (state_dtype != DType::kNone) return state_dtype;
      const bool wide = param == DType::kFloat16 || (param == DType::kBFloat16 && master_name);
      return wide ? DType::kFloat32 : param;
    }
  };

  struct Member {
    py::object param, grad, state;
    int32_t group, number, index;
    py::handle step, master, arrays[kMaxStates], scales[kMaxStates];
  };

  // So many have their objects on the way to the cache together. See Note [Fetching ahead].
  static constexpr size_t kMembersAtOnce = 16;

  void prefetch_tensor(py::handle object) const {
    if (object && inspector_.is_plain(object)) prefetch_metadata(object.ptr() + 1);
  }

  std::vector<Member> list_members(const std::vector<GroupOptions>& options, py::handle states,
                                   bool everyone) const {
    StateCursor cursor(states);
    std::vector<Member> members;
    members.reserve(PyDict_Size(states.ptr()));
    for (int32_t group = 0, number = 0; group < std::ssize(options); ++group) {
      PyObject* list = options[group].params.ptr();
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i, ++number) {
        if (i + 16 < PyList_GET_SIZE(list)) prefetch(PyList_GET_ITEM(list, i + 16));
        if (i + 8 < PyList_GET_SIZE(list)) prefetch_tensor(PyList_GET_ITEM(list, i + 8));
        auto param = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(list, i));
        py::object state = cursor.pass(param), grad = param.attr(grad_);
        if (grad.is_none() && !everyone) continue;
        if (!grad.is_none() && !state) state = entry_of(states, param);
        members.push_back({std::move(param), std::move(grad), std::move(state), group, number,
                           static_cast<int32_t>(i)});
      }
    }
    return members;
  }

  void find_arrays(std::span<Member> members, const std::vector<GroupOptions>& options) const {
    for (const Member& member : members) {
      if (member.grad.is_none()) continue;
      if (!member.state) throw LacksState{};
      require(PyDict_CheckExact(member.state.ptr()));
      prefetch(reinterpret_cast<PyDictObject*>(member.state.ptr())->ma_keys, 3);
    }
    for (Member& member : members) {
      if (member.grad.is_none()) continue;
      const auto find = [&](py::handle name) {
        PyObject* array = PyDict_GetItem(member.state.ptr(), name.ptr());
        prefetch(array);
        return array;
      };
      member.step = find(step_);
      const GroupOptions& own = options[member.group];
      for (size_t i = 0; i < states_.size(); ++i) {
        member.arrays[i] = find(own.has_codes ? codes_[i] : states_[i]);
        if (own.has_codes) member.scales[i] = find(scales_[i]);
      }
      if (own.master_name) member.master = find(own.master_name);
    }
    for (const Member& member : members) {
      for (const py::handle tensor : {py::handle(member.param), member.step, member.master})
        prefetch_tensor(tensor);
      for (const py::handle array : member.arrays) prefetch_tensor(array);
    }
  }

  py::object walk(py::handle groups, py::handle states, const py::list& all_packs,
                  bool everyone) const {
    require(PyList_CheckExact(groups.ptr()));
    std::vector<PackedSettings> settings;
    std::vector<GroupOptions> options;
    py::list scalars, params, grads;
    std::optional<double> max_grad_norm;
    for (const py::handle group : groups) {
      require(PyDict_CheckExact(group.ptr()));
      settings.push_back(read_settings(group, scalars));
      options.push_back(read_options(group));
      const py::object given = option(group, max_grad_norm_);
      const double limit = given.is_none() ? 0 : number(given, kBound);
      require(limit == max_grad_norm.value_or(limit));
      max_grad_norm = limit;
    }

    PackFinder packs(inspector_, all_packs);
    std::vector<Member> members = list_members(options, states, everyone);
    std::vector<PackedRow> layout;
    layout.reserve(members.size());
    std::optional<DLDevice> device;
    bool any_grad = false;
    for (size_t first = 0; first < members.size(); first += kMembersAtOnce) {
      const auto some =
          std::span(members).subspan(first, std::min(kMembersAtOnce, members.size() - first));
      find_arrays(some, options);
      for (const Member& member : some) {
        const bool stepped = !member.grad.is_none();
        const std::optional<Seen> seen = inspector_.try_look(member.param);
        const bool fit = seen && is_floating(seen->type());
        if (!fit && !stepped) continue;
        require(fit && seen->device == device.value_or(seen->device));
        require(seen->device.device_type == kDLCPU || seen->device.device_type == kDLCUDA);
        device = seen->device;
        PackedRow row{.number = member.number};
        if (stepped) {
          require(inspector_.is_plain(member.grad));
          any_grad = true;
          row.group = member.group;
          place_state(row, *seen, member, options[member.group], packs);
        }
        params.append(member.param);
        grads.append(member.grad);
        layout.push_back(row);
      }
    }
    require(any_grad);
    for (const py::handle scalar : scalars) {
      const DLDevice where = inspector_.look(scalar).device;
      require(where == *device || where.device_type == kDLCPU);
    }
    return py::make_tuple(params, grads, packs.needed, as_bytes(layout), as_bytes(settings),
                          scalars);
  }

  PackedSettings read_settings(py::handle group, py::list& scalars) const {
    PackedSettings settings{.maximize = double(is_on(group, maximize_))};
    for (size_t i = 0; i < keys_.size(); ++i) {
      py::object value = option(group, keys_[i].name);
      if (keys_[i].position >= 0) {
        require((PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && py::len(value) == 2);
        value = py::reinterpret_borrow<py::object>(
            PySequence_Fast_GET_ITEM(value.ptr(), keys_[i].position));
      }
      if (declared_.inputs[i].kind == Input::kScalar && inspector_.is_plain(value)) {
        const Seen seen = inspector_.look(value);
        require(seen.numel() == 1 && is_floating(seen.type()) && !is_16_bit(seen.type()));
        scalars.append(value);
        settings.inputs[i] = NAN;
      } else {
        settings.inputs[i] = number(value, declared_.inputs[i].range);
      }
    }
    return settings;
  }

  GroupOptions read_options(py::handle group) const {
    const py::object params = option(group, params_), extra = entry_of(group, extra_weight_bits_);
    require(PyList_CheckExact(params.ptr()));
    py::handle master_name;
    if (is_on(group, master_weights_)) {
      master_name = master_param_;
    } else if (const double bits = extra ? number(extra, kNonNegative) : 0; bits > 0) {
      require(bits == 8 || bits == 16);
      master_name = bits == 8 ? extra_8_bits_ : extra_16_bits_;
    }
    const DType dtype = dtype_named(option(group, state_dtype_));
    const bool stochastic =
        option(group, stochastic_rounding_).is_none() || is_on(group, stochastic_rounding_);
    return {params,     master_name,
            dtype,      dtype == DType::kInt8,
            stochastic, Seed(option(group, rounding_seed_))};
  }

  DType dtype_named(py::handle option) const {
    const auto found =
        std::ranges::find_if(dtypes_, [&](auto& each) { return option.is(each.first); });
    require(found != dtypes_.end());
    return found->second;
  }

  // The user may have assigned a state in another encoding, which Python then converts.
  void expect_no_rivals(const Member& member, const GroupOptions& options, bool has_master) const {
    const size_t used = 1 + states_.size() * (1 + options.has_codes) + has_master;
    if (static_cast<size_t>(PyDict_GET_SIZE(member.state.ptr())) == used) return;
    const auto expect_absent = [&](py::handle name) {
      if (PyDict_GetItem(member.state.ptr(), name.ptr())) throw LacksState{};
    };
    for (size_t i = 0; i < states_.size(); ++i) {
      expect_absent(options.has_codes ? states_[i] : codes_[i]);
    }
    for (const py::handle name : {master_param_, extra_8_bits_, extra_16_bits_}) {
      if (!has_master || !name.is(options.master_name)) expect_absent(name);
    }
  }

  void place_state(PackedRow& row, const Seen& param, const Member& member,
                   const GroupOptions& options, PackFinder& packs) const {
    // With a `length` it is a vector, and otherwise like the parameter.
    const auto place = [&](py::handle tensor, int64_t length = -1) {
      if (!tensor || tensor.is_none()) throw LacksState{};
      const Seen array = inspector_.look(tensor);
      require(array.device == param.device);
      require(length < 0 ? array.is_laid_out_like(param)
                         : array.numel() == length && array.is_contiguous());
      return packs.place(tensor, array);
    };
    row.step = place(member.step, 1);
    for (size_t i = 0; i < states_.size(); ++i) {
      row.states[i] = place(member.arrays[i]);
      if (options.has_codes) {
        row.scales[i] = place(member.scales[i], code_blocks(param.numel()));
      } else if (static_cast<DType>(row.states[i].dtype) != options.state_dtype_for(param.type())) {
        throw LacksState{};
      }
    }
    const bool has_master = options.master_name && is_16_bit(param.type());
    if (has_master) row.master = place(member.master);
    expect_no_rivals(member, options, has_master);
    row.stochastic = options.stochastic;
    row.rounding_stream = options.seed.stream_of(member.index, member.number);
  }

  const Declaration& declared_;
  const Inspector inspector_;
  std::vector<Key> keys_;
  std::vector<py::str> states_, codes_, scales_;
  std::vector<std::pair<py::object, DType>> dtypes_;
  const py::str grad_ = interned("grad"), params_ = interned("params"), step_ = interned("step"),
                master_param_ = interned("master_param"), maximize_ = interned("maximize"),
                max_grad_norm_ = interned("max_grad_norm"),
                master_weights_ = interned("master_weights"),
                stochastic_rounding_ = interned("stochastic_rounding"),
                state_dtype_ = interned("state_dtype"),
                extra_weight_bits_ = interned("extra_weight_bits"),
                extra_8_bits_ = interned("extra_8_bits"),
                extra_16_bits_ = interned("extra_16_bits"),
                rounding_seed_ = interned("rounding_seed");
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
  py::class_<Gatherer>(module, "Gatherer").def(py::init<int>()).def("gather", &Gatherer::gather);
  module.attr("Computed") = computed_type();
}

}  // namespace torchops
