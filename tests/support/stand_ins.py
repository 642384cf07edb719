"""Does everything to a stand-in that can be done to a tensor, and lists what went wrong.

Each use must give what it gives for a plain gradient, or raise an error of ours.
"""

import contextlib
import copy
import io
import itertools
import pickle
import re
import warnings

import numpy
import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from torchops_ds.optim import FusedSGD

OURS = re.compile("offload_gradients: expected no use|used and freed|for tensor subclasses")
# They leave their results uninitialized.
UNDEFINED = re.compile("empty|^new$")


class Gradients:
    """Makes gradients of one kind: "plain", "offloaded" or "used"."""

    def __init__(self, kind, device):
        self.kind, self.device, self._made = kind, device, []

    def of(self, values):
        values = values.detach().to(self.device, copy=True).contiguous()
        param = torch.zeros_like(values).requires_grad_()
        offloads = self.kind == "offloaded"
        optimizer = FusedSGD([param], lr=1, cpu_offload=offloads, offload_gradients=offloads)
        with optimizer.step_in_backward() if self.kind == "used" else contextlib.nullcontext():
            param.backward(values)
        self._made.append((param, optimizer))
        assert (type(param.grad) is torch.Tensor) == (self.kind == "plain")
        return param.grad

    def stepped(self):
        """What a step makes of all that has been done to them."""
        for _, optimizer in self._made if self.kind != "used" else ():
            with optimizer:
                optimizer.step()
        return [param.detach().cpu() for param, _ in self._made if self.kind != "used"]


def _comparable(value):
    if isinstance(value, numpy.ndarray):
        return torch.from_numpy(value.copy())
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float | complex) else repr(value)
    value = value.detach().to("cpu", copy=True)
    return value.clone() if value.layout == torch.strided else value.to_dense()


def _outcome(use, gradients):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tree_map(_comparable, tree_flatten(use(gradients))[0]), gradients.stepped()


def fault_of(name, use, kind, device):
    """None if all is well, or if a plain gradient cannot be used so either."""
    try:
        expected = _outcome(use, Gradients("plain", device))
    except Exception:
        return None
    try:
        actual = _outcome(use, Gradients(kind, device))
    except Exception as error:
        return None if OURS.search(str(error)) else f"{name}: {error!r:.300}"
    if UNDEFINED.search(name):
        return None
    try:
        for ours, theirs in zip(actual[0], expected[0], strict=True):
            assert ours == theirs if isinstance(ours, str) else _are_close(ours, theirs)
        assert kind == "used" or _are_close(actual[1], expected[1])
    except (AssertionError, ValueError, TypeError) as error:
        return f"{name}: another value: {error!r:.300}"
    return None


def _are_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
    return True


def _uses_of_an_op(info, sample):
    flat, layout = tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(function, gradients, out=None):
        def converted(value):
            if not isinstance(value, torch.Tensor):
                return value
            is_a_gradient = value.dtype == torch.float32 and value.layout == torch.strided
            return gradients.of(value) if is_a_gradient else value.to(gradients.device, copy=True)

        first, others, keywords = tree_unflatten([*map(converted, flat)], layout)
        return function(first, *others, **keywords, **({} if out is None else {"out": out}))

    def into_a_gradient(gradients):
        result = call(info.op, Gradients("plain", gradients.device))
        return call(info.op, gradients, gradients.of(torch.zeros_like(result)))

    yield info.name, lambda gradients: call(info.op, gradients)
    if info.inplace_variant:
        yield f"{info.name}_", lambda gradients: call(info.inplace_variant, gradients)
    if info.supports_out:
        yield f"{info.name}(out=)", into_a_gradient


def faults_of_every_op(kind, device, samples):
    """Returns them, and how many uses were tried."""
    from torch.testing._internal.common_methods_invocations import op_db

    faults, count = [], 0
    for info in (each for each in op_db if each.supports_dtype(torch.float32, "cpu")):
        torch.manual_seed(0)
        every = [*itertools.islice(info.sample_inputs("cpu", torch.float32), 40)]
        for sample in every[:: -max(1, -(-len(every) // samples))]:
            for name, use in _uses_of_an_op(info, sample):
                faults.append(fault_of(name, use, kind, device))
                count += 1
    return sorted({fault for fault in faults if fault}), count


_VALUES = torch.tensor([[2.0, -1.0], [0.5, 3.0]])
# Their results are addresses, or say what the object is.
_ABOUT_THE_OBJECT = {"untyped_storage", "storage", "type", "is_shared", "is_set_to", "volatile"}
_ABOUT_THE_OBJECT |= {"register_hook", "register_post_accumulate_grad_hook", "storage_type"}


def _arguments(gradients):
    other, index = (_VALUES.T * 2).to(gradients.device), torch.tensor([1, 0]).to(gradients.device)
    return [
        *[(), (0,), (1,), (4,), (0, 1), ((4,),), (torch.float16,), ("cpu",), (abs,)],
        *[(other,), (other, other), (other > 0, 2.0), (0, index), (0, index, other), (other, max)],
    ]


def _uses_of_the_class():
    def method(name, number):
        def use(gradients):
            grad = gradients.of(_VALUES)
            return getattr(grad, name)(*_arguments(gradients)[number])

        return use

    def setter(name, value):
        def use(gradients):
            grad = gradients.of(_VALUES)
            setattr(grad, name, value.to(gradients.device) if torch.is_tensor(value) else value)
            return grad + 0

        return use

    for name in (name for name in dir(torch.Tensor) if not name.startswith("_")):
        if callable(getattr(torch.Tensor, name)):
            for number in range(len(_arguments(Gradients("plain", "cpu")))):
                yield name, method(name, number)
        else:
            yield name, lambda gradients, name=name: getattr(gradients.of(_VALUES), name)
            for value in (_VALUES * 3, True, None, torch.float32):
                yield f"{name} =", setter(name, value)


def _saved_and_loaded(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _given_to_another_tensor(grad):
    other = torch.zeros_like(_VALUES).to(grad.device)
    other.data = grad
    return other + 0


PROTOCOLS = {
    "format": lambda grad: f"{grad[0, 0]:.3f}",
    "float": lambda grad: float(grad[0, 1]),
    "bool": lambda grad: bool(grad[0, 1]),
    "list": list,
    "contains": lambda grad: 2.0 in grad,
    "setitem": lambda grad: grad.__setitem__(0, 7),
    "array": numpy.asarray,
    "from_dlpack": torch.from_dlpack,
    "to_dlpack": lambda grad: torch.from_dlpack(torch.utils.dlpack.to_dlpack(grad)),
    "bytes of the storage": lambda grad: grad.untyped_storage().cpu().tolist(),
    "set_ of another": lambda grad: torch.empty(0).to(grad.device).set_(grad) + 0,
    "data of another": _given_to_another_tensor,
    "as a parameter": lambda grad: torch.nn.Parameter(grad) + 0,
    "copy": lambda grad: copy.copy(grad) + 0,
    "pickle": lambda grad: pickle.loads(pickle.dumps(grad)),
    "save": _saved_and_loaded,
    "tensor": torch.tensor,
}


def faults_of_every_method(kind, device):
    uses = [*_uses_of_the_class()]
    uses += [(name, lambda made, f=f: f(made.of(_VALUES))) for name, f in PROTOCOLS.items()]
    faults = [(name, fault_of(name, use, kind, device)) for name, use in uses]

    def counts(name, fault):
        is_an_address = name in _ABOUT_THE_OBJECT or name.endswith("_ptr")
        return fault and not (is_an_address and "another value" in fault)

    return sorted({fault for name, fault in faults if counts(name, fault)}), len(uses)
