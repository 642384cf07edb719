"""Stands in for a gradient that lies on the host, and gives every op the result that it would have.

Edits in place, reductions and views work on the host's float32 values. Any other op gets a copy on
the device, in the gradient's dtype. A collective gets the gradient itself back for a while.
"""

import contextlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._stores.threads import host_threads
from .._torch import references
from .._torch.autograd import current_backward_pass
from .._torch.compiler import never_traced
from .._torch.dispatcher import arguments_that_may_change, map_tensors, op_name, written_arguments
from . import holders
from .mover import HostSum
from .stand_in import StandIn, call_on_real, stand_ins_in

aten = torch.ops.aten

_REDUCTIONS = {
    f"aten::{name}"
    for name in (
        *("linalg_vector_norm", "norm", "_foreach_norm", "_foreach_max", "_local_scalar_dense"),
        *("sum", "mean", "std", "var", "max", "min", "amax", "amin", "aminmax", "any", "all"),
    )
}
_UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
_UNMARKED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
_DEPEND_ON_THE_DTYPE = {"aten::nan_to_num_", "aten::nextafter_"}
_LARGE = 1 << 20


def _message(what: str) -> str:
    return (
        f"offload_gradients: expected no use of a gradient's memory, which is on the host, got "
        f"{what}. Work on `param.grad.clone()`, and assign the result to `param.grad`."
    )


class HostGradient(StandIn):
    no_memory = _message("a use of it")
    total: HostSum
    host: Tensor
    """All of the sum's memory, or a view of it. Read it through `on_host()`."""

    @staticmethod
    def of(total: HostSum, host: Tensor, like: Tensor) -> "HostGradient":
        stand_in = HostGradient.shaped(host, like.dtype, like.device)
        stand_in.total, stand_in.host, stand_in.backing = total, host, total.lent
        return stand_in

    def on_host(self) -> Tensor:
        self.total.wait()
        return self.host

    def on_device(self) -> Tensor:
        return self.on_host().to(self.dtype, copy=True).to(self.device)

    def readable(self) -> Tensor:
        return self.unwrapped() if self.backing else self.on_device()

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.add_.Tensor and not kwargs and _is_another_gradient(*args):
            # Whoever else holds it may write to it again before it has been sent.
            counts, in_backward = references.counts(lambda: args[1]), current_backward_pass() != -1
            is_safe = args[1].is_cpu or (in_backward and holders.is_only_autograds(counts))
            total = args[0].total
            total.mover.add(total, args[1] if is_safe else args[1].clone(), is_first=False)
            return args[0]
        found = list(stand_ins_in(args, kwargs := kwargs or {}))
        if any(each.backing for each in found):
            return call_on_real(op, args, kwargs)
        for each in found:
            if not isinstance(each, HostGradient):
                each.readable()  # it raises
        if "c10d" in op.namespace:
            return _call_a_collective(op, args, kwargs, found)
        return _run(op, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        if self.backing:
            return repr(self.unwrapped())
        return f"HostGradient({self.on_host()}, stands for {self.dtype} on {self.device})"


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(_message(what))


def _call_a_collective(op: Any, args: Any, kwargs: dict[str, Any], found: list[Any]) -> Any:
    """Its schema does not say what it writes, or when. So it gets the gradients themselves."""
    held = []  # or one would return to the host as the next is lent
    for each in found:
        if not each.backing:
            each.total.mover.lend(each.total, each.dtype, each.device)
        held.append(each.unwrapped())
    return call_on_real(op, args, kwargs)


def _is_another_gradient(first: Any, other: Any) -> bool:
    is_on_host = type(first) is HostGradient and not first.backing
    is_whole = is_on_host and first.host is first.total.memory.shaped
    if not (is_whole and type(other) is Tensor and other.layout == torch.strided):
        return False
    return (other.shape, other.dtype, other.device) == (first.shape, first.dtype, first.device)


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = op_name(op)
    first: Any = args[0] if args else None
    is_a_list = isinstance(first, list)
    if name == _UNSCALE:
        return _unscale(op, *args)
    if is_a_list and name.startswith("aten::_foreach_") and len(first) > 1 and _splits(args):
        rows = [[[x[i]] if isinstance(x, list) else x for x in args] for i in range(len(first))]
        results = [op(*row, **kwargs) for row in rows]
        return None if results[0] is None else [result[0] for result in results]
    lead = first[0] if is_a_list and len(first) == 1 else first
    if type(lead) is not HostGradient or not name.startswith("aten::"):
        return _on_device(op, args, kwargs)
    if op is aten.record_stream.default:  # there is no memory on the device to protect
        return None
    if torch.Tag.inplace_view in op.tags or op in (aten.view.dtype, aten.view_as_complex.default):
        _refuse(str(op))
    if op.is_view or name in _UNMARKED_VIEWS:
        with torch.inference_mode(False):
            views = op(lead.host, *args[1:], **kwargs)
            return map_tensors(Tensor, lambda view: HostGradient.of(lead.total, view, lead), views)
    written = [position for position, _ in written_arguments(op)]
    if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):  # noqa: SLF001
        return op(lead.on_host(), **{**kwargs, "dtype": kwargs.get("dtype") or lead.dtype})
    is_an_edit = written == [0] and torch.Tag.nondeterministic_seeded not in op.tags
    is_an_edit &= name not in _DEPEND_ON_THE_DTYPE or lead.dtype == lead.host.dtype
    if not (is_an_edit or (name in _REDUCTIONS and not written)):
        return _on_device(op, args, kwargs)
    with host_threads() if lead.numel() >= _LARGE else contextlib.nullcontext():
        result = _on_host(op, lead, args, kwargs)
    if is_an_edit:
        return None if is_a_list else lead
    dtype = kwargs.get("dtype") or next((x for x in args if isinstance(x, torch.dtype)), lead.dtype)
    return map_tensors(
        Tensor, lambda x: (x.to(dtype) if x.is_floating_point() else x).to(lead.device), result
    )


def _splits(args: Any) -> bool:
    """Whether an op on lists can take one item of each at a time."""
    return not any(isinstance(each, Tensor) and each.dim() > 0 for each in args)


def _on_host(op: Any, lead: HostGradient, args: Any, kwargs: dict[str, Any]) -> Any:
    def widened(tensor: Any) -> Tensor:
        if type(tensor) is HostGradient:
            return tensor.on_host()
        return tensor.cpu().to(lead.host.dtype) if tensor.dtype == lead.dtype else tensor.cpu()

    args, kwargs = map_tensors(Tensor, widened, (args, kwargs))
    if (
        op is aten.mul_.Tensor
        and isinstance(args[1], Tensor)
        and not args[1].dim()
        and args[1] == 1
    ):
        return None  # as in most steps of clip_grad_norm_
    if op is aten.linalg_vector_norm.default and lead.numel() >= _LARGE and args[1:] in ((), (2,)):
        return torch.ops.deepspeed.grad_norm([args[0]])  # torch's loses digits on the CPU
    return op(*args, **kwargs)


def _unscale(op: Any, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if others := [grad for grad in grads if type(grad) is not HostGradient]:
        op(others, found_inf, inverse_scale)
    flag = found_inf.to("cpu", copy=True)
    with host_threads():
        op([g.on_host() for g in grads if type(g) is HostGradient], flag, inverse_scale.cpu())
    found_inf.copy_(flag)


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[int, tuple[HostGradient, Tensor]] = {}

    def copied(stand_in: HostGradient) -> Tensor:
        if id(stand_in) not in copies:
            copies[id(stand_in)] = stand_in, stand_in.on_device()
        return copies[id(stand_in)][1]

    real_args, real_kwargs = map_tensors(HostGradient, copied, (args, kwargs))
    result, changed = op(*real_args, **real_kwargs), arguments_that_may_change(op)
    written = [args[at] if at < len(args) else kwargs.get(key) for at, key in changed]
    edited: dict[int, HostGradient] = {}

    def write_back(stand_in: HostGradient) -> None:
        if (copy := copied(stand_in)).shape != stand_in.shape:
            _refuse(f"{op}, which resizes it")
        stand_in.host.copy_(copy.cpu())
        edited[id(copy)] = stand_in

    map_tensors(HostGradient, write_back, written)
    return map_tensors(Tensor, lambda tensor: edited.get(id(tensor), tensor), result)


def host_values(grad: Any) -> Any:
    """The tensor that a step reads for this gradient."""
    if not isinstance(grad, StandIn):
        return grad
    return grad.on_host() if type(grad) is HostGradient and not grad.backing else grad.unwrapped()
