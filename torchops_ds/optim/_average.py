"""An exponential moving average of the weights."""

import contextlib
import functools
import os
import reprlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _shards
from .._checkpoint import float32_weights
from .._checks import FLOAT_DTYPES, NON_NEGATIVE, SHARE, check_number, dtype_text, refuse, switch
from .._codecs import EXTRA_BITS, Floats
from .._codecs.base import RUN, expect_like
from .._declarations import KERNELS
from .._interrupts import deferred_interrupt
from .._operands import Format, Operands
from .._rules import kernels, options
from .._rules.bucket import as_scalar
from .._state import seeds
from .._state.entries import STEP, NewArrays, State
from .._step.buckets import expect_apart
from .._stores.file import FileStore
from .._stores.host import HostStore
from .._stores.memory import Store
from .._stores.task import Task
from .._stores.threads import host_threads
from .._tensors import lasting_tensors
from .._torch.compiler import never_traced
from .._torch.tensors import drop_gathered_weights
from .._values import Scalar, from_text, from_texts, plain
from ..swap._arguments import PathArgument, encoded_path

_OWNER, _AVERAGE, _FORMAT_VERSION = "FusedEMA", "average", 1
_SEED = 0x2545F491
"""Any will do. An optimizer's comes from the weights, so their random bits are unrelated."""

_KERNEL, _EXTRA = KERNELS["average"], EXTRA_BITS[8]
_FORMATS = {
    dtype: Format([Floats(_AVERAGE, torch.promote_types(dtype, torch.float32))])
    for dtype in FLOAT_DTYPES
} | {torch.bfloat16: Format([Floats(_AVERAGE, torch.bfloat16)], _EXTRA)}
"""How the average of a weight is stored, by the weight's dtype."""
_AS_A_WEIGHT = Format([]), Format([], _EXTRA)


class FusedEMA:
    """An average of the weights that does not stall on bfloat16, beside any optimizer::

        average += (1 - decay) * (weight - average)

    It starts as the weights are now. That of a bfloat16 weight takes 3 bytes, as a bfloat16 with 8
    extra bits that are rounded at random. Any other is in float32, or in float64.

    Args:
        params: the tensors to average. Load, cast and shard the model first, as Accelerate's
            `prepare` may replace its parameters.
        decay: a number from 0 to 1, or a one-element tensor. Assign to `.decay` to change it.
        cpu_offload: keep the average in the host's memory, and update it with the host's cores.
        swap_dir: keep it in a file there, until `close()` or exit.

    >>> p = torch.ones(2)
    >>> ema = FusedEMA([p], decay=0.75)
    >>> p += 4
    >>> ema.update()
    >>> with ema.applied():
    ...     p
    tensor([2., 2.])
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        decay: Scalar = 0.9999,
        *,
        cpu_offload: bool = False,
        swap_dir: PathArgument | None = None,
    ) -> None:
        self._params, self.decay = _checked_params(params), decay
        offloads = switch(_OWNER, "cpu_offload", from_text(cpu_offload))
        swap_dir = from_texts({"swap_dir": swap_dir}, ["swap_dir"])["swap_dir"]
        self._options = {"cpu_offload": offloads, "swap_dir": swap_dir}
        self._store: Store = HostStore(_OWNER, options.BUFFER_BYTES) if offloads else Store()
        if swap_dir is not None:
            folder = Path(os.fsdecode(encoded_path(_OWNER, "swap_dir", swap_dir))).absolute()
            self._store = FileStore(_OWNER, folder, options.BUFFER_BYTES, offloads)
        self._is_applied = False
        self._formats = [_FORMATS[param.dtype] for param in self._params]
        self._keys = [seeds.rounding_key(_SEED, i, i, p) for i, p in enumerate(self._params)]
        self._states = self._copies([{"step": 0.0, _AVERAGE: param} for param in self._params])

    @property
    def decay(self) -> Scalar:
        """The share of the old average that the next update keeps.

        >>> ema = FusedEMA([torch.ones(2)])
        >>> ema.decay = 0.99
        """
        return self._decay

    @decay.setter
    def decay(self, decay: Scalar) -> None:
        decay = plain(from_text(decay))
        if not torch.compiler.is_compiling():
            check_number(_OWNER, "decay", decay, SHARE)
        self._decay = decay

    def update(self) -> None:
        """Move the average towards the weights. Call it after each step of the optimizer.

        >>> FusedEMA([torch.ones(2)]).update()
        """
        self._expect_not_applied("update")
        if torch.compiler.is_compiling() and not self._store.on_host:
            with torch.no_grad():
                for members in self._members():
                    self._update(members)
        else:
            self._run(self._update, only_reads=True)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model has the average, and after which it has its weights again.

        The two change places, so the device needs no more memory. Do not train or cast inside it.

        >>> with FusedEMA([torch.ones(2)]).applied():
        ...     pass
        """
        self._expect_not_applied("applied")
        # A narrower weight cannot hold its average meanwhile, so it waits on the host.
        pairs = zip(self._params, self._states, strict=True)
        narrow = {i: x[_AVERAGE] for i, (p, x) in enumerate(pairs) if p.dtype != x[_AVERAGE].dtype}
        kept = {i: _shards.local(self._params[i]).detach().to("cpu", copy=True) for i in narrow}
        try:
            with deferred_interrupt():
                self._exchange(narrow)
                self._is_applied = True
            lent = self._digests(narrow)
            yield
            is_changed = lent != self._digests(narrow)
        finally:
            with deferred_interrupt():
                if self._is_applied:
                    self._exchange(kept)
                    self._is_applied = False
        if is_changed:
            raise RuntimeError(
                f"{_OWNER}.applied: a parameter was changed or cast inside the block, and that has "
                "gone into the average. The model has its weights again. Load the average anew."
            )

    def fp32_state_dict(self, model: torch.nn.Module, *, on_cpu: bool = False) -> dict[str, Any]:
        """The model's `state_dict` in float32, with the averages in place of its weights.

        Args:
            model: the one whose parameters are averaged.
            on_cpu: give whole tensors on the CPU. For a sharded model, all ranks must call this.

        >>> model = torch.nn.Linear(2, 2).bfloat16()
        >>> FusedEMA(model.parameters()).fp32_state_dict(model)["weight"].dtype
        torch.float32
        """
        self._expect_not_applied("fp32_state_dict")
        states = dict(zip(self._params, self._states, strict=True))

        def value_of(param: Tensor) -> Tensor | None:
            if (state := states.get(param)) is None:
                return None
            wide = _shards.local(float32_weights.widened(state[_AVERAGE], state))
            return _shards.spread_like(param, wide if on_cpu else wide.to(param.device))

        with torch.no_grad():
            owner = f"{_OWNER}.fp32_state_dict"
            return float32_weights.float32_entries(owner, model, states, value_of, on_cpu)

    def state_dict(self) -> dict[str, Any]:
        """The decay and the averages. As in torch, the tensors are live.

        >>> sorted(FusedEMA([torch.ones(2)]).state_dict())
        ['decay', 'format_version', 'state']
        """
        self._expect_not_applied("state_dict")
        states = [dict(state) for state in self._states]
        return {"decay": float(self.decay), "format_version": _FORMAT_VERSION, "state": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint. One that does not fit raises, and changes nothing.

        Args:
            state_dict: of this class for weights of any dtype, or of diffusers' `EMAModel`. Its
                decay replaces ours. The warm-up of diffusers' class is left behind.

        >>> ema = FusedEMA([torch.ones(2)])
        >>> ema.load_state_dict({"decay": 0.5, "shadow_params": [torch.zeros(2)]})
        """
        self._expect_not_applied("load_state_dict", needs_whole=False)
        saved = _checked_states(state_dict, self._params)
        check_number(_OWNER, "state_dict['decay']", decay := state_dict.get("decay"), SHARE)
        arrays = [_shards.local(x) for state in saved for x in state.values() if torch.is_tensor(x)]
        store, self._store = self._store, self._store.for_load(arrays, {})
        with lasting_tensors(), deferred_interrupt():
            if self._store is not store or not self._lie_well():  # a step has failed
                self._states = self._copies([{"step": 0.0, _AVERAGE: p} for p in self._params])
            for ours, theirs in zip(self._states, saved, strict=True):
                _load(ours, theirs)
            self.decay = decay  # type: ignore[assignment]

    def close(self) -> None:
        """Free the buffers, and remove any file.

        >>> FusedEMA([torch.ones(2)], cpu_offload=True).close()
        """
        self._store.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"params": self._params, "options": self._options, "saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FusedEMA.__init__(self, state["params"], **state["options"])
        self.load_state_dict(state["saved"])

    def _expect_not_applied(self, method: str, needs_whole: bool = True) -> None:
        if self._is_applied:
            raise RuntimeError(f"{_OWNER}.{method}: expected no call inside applied(), got one")
        if needs_whole:
            self._store.expect_whole()

    @lasting_tensors()
    def _copies(self, sources: list[State]) -> list[State]:
        """In the store. An array that a source lacks starts at 0."""
        new = NewArrays(self._store)
        states: list[State] = [{} for _ in sources]
        for state, source, param, format in zip(
            states, sources, self._params, self._formats, strict=True
        ):
            for array in (STEP, *format.arrays):
                new.add(state, param, array, source.get(array.key, 0))
        new.deliver()
        return states

    def _lie_well(self) -> bool:
        """False once the model has gone to another device or layout, or a file has been lost."""
        store = self._store
        for param, state in zip(self._params, self._states, strict=True):
            weight, average = _shards.local(param), _shards.local(state[_AVERAGE])
            if weight.shape != average.shape:
                expected = f"shape {list(average.shape)}, as when it was given"
                refuse(_OWNER, "params", expected, list(weight.shape))
            is_counted_there = store.offloads or state["step"].device == weight.device
            if not (is_counted_there and store.takes(average, weight)):
                return False
        return True

    def _members(self) -> list[list[Operands]]:
        """By device. The average takes the gradient's place too, as that never has to travel."""
        found: dict[torch.device, list[Operands]] = {}
        for number, (param, state) in enumerate(zip(self._params, self._states, strict=True)):
            format, key = self._formats[number], self._keys[number]
            arrays = [_shards.to_local(state[name]) for name in format.keys]
            weight = _shards.to_local(param)
            member = Operands(format, weight, arrays[0], state["step"], arrays, param, number, key)
            found.setdefault(weight.device, []).append(member)
        return list(found.values())

    @never_traced
    def _run(self, function: Callable[[list[Operands]], None], only_reads: bool) -> None:
        threads = host_threads() if self._store.offloads else contextlib.nullcontext()
        with lasting_tensors(), deferred_interrupt(), threads:
            if not self._lie_well():
                self._states = self._copies(self._states)
            tasks = [
                Task(each, function, only_reads_weights=only_reads) for each in self._members()
            ]
            with self._store.stepping():
                self._store.run(tasks)

    def _update(self, members: list[Operands]) -> None:
        """For the kernel, the average is the weight, and the model's weight is its gradient."""
        turned = [
            each._replace(
                format=_AS_A_WEIGHT[each.format.low_bits is not None],
                weight=each.state[0],
                grad=each.weight,
                state=each.state[1:],
                param=each.state[0],
            )
            for each in members
        ]
        rate = 1 - as_scalar(self._decay, members[0].weight.device)
        arguments = {**kernels.for_fused_step(_KERNEL, turned), "hyperparameters": [rate]}
        kernels.call_op("fused_step_", turned, arguments)

    def _exchange(self, others: Mapping[int, Tensor]) -> None:
        """Swap weights and averages. The parameters that `others` lists get its values instead."""
        if any(map(_shards.is_sharded, self._params)):
            drop_gathered_weights()
        self._run(functools.partial(_swap, others), only_reads=False)
        with lasting_tensors():
            for number, value in others.items():
                _shards.local(self._params[number]).copy_(_shards.local(value))
        torch.autograd.graph.increment_version(self._params)  # a DTensor's is not its shard's

    def _digests(self, left_out: Container[int]) -> list[int]:
        """No version tells of a cast, or of an edit through `.data`."""
        params = (param for i, param in enumerate(self._params) if i not in left_out)
        return [seeds.digest_of_values(param, self._store.offloads) for param in params]


def _swap(left_out: Container[int], members: list[Operands]) -> None:
    for member in (each for each in members if each.number not in left_out):
        for piece in member.pieces(4 * RUN):
            held = piece.weight.clone()
            piece.weight.copy_(piece.state[0])
            piece.state[0].copy_(held)


def _checked_params(params: Any) -> list[Tensor]:
    if isinstance(params, Tensor | Mapping | set) or not isinstance(params, Iterable):
        refuse(
            _OWNER, "params", "tensors in order, such as model.parameters()", type(params).__name__
        )
    if not (found := list(params)):
        refuse(_OWNER, "params", "at least one tensor", "none")
    for index, param in enumerate(found):
        name = f"params[{index}]"
        if not isinstance(param, Tensor) or torch.nn.parameter.is_lazy(param) or param.is_meta:
            refuse(_OWNER, name, "a tensor with values", reprlib.repr(param))
        if param.dtype not in FLOAT_DTYPES:
            refuse(_OWNER, name, "float32, bfloat16, float16 or float64", dtype_text(param.dtype))
    expect_apart(_OWNER, found)  # a weight that came twice would be swapped twice
    return found


def _checked_states(saved: Any, params: list[Tensor]) -> list[State]:
    owner = f"{_OWNER}.load_state_dict"
    if not (isinstance(saved, Mapping) and {"state", "shadow_params"} & saved.keys()):
        expected = "that of a FusedEMA, or of diffusers' EMAModel"
        refuse(
            owner,
            "state_dict",
            expected,
            reprlib.repr(list(saved) if isinstance(saved, Mapping) else saved),
        )
    if saved.get("format_version", 0) > _FORMAT_VERSION:
        expected = f"at most {_FORMAT_VERSION} (upgrade torchops_ds to load this)"
        refuse(owner, "format_version", expected, saved["format_version"])
    count = saved.get("optimization_step", 0)
    states = saved.get("state") or [
        {"step": count, _AVERAGE: x} for x in saved.get("shadow_params", ())
    ]
    if not isinstance(states, list) or len(states) != len(params):
        refuse(
            owner,
            "state_dict",
            f"a list of {len(params)} averages",
            f"{len(states)} in a {type(states).__name__}",
        )
    for index, (state, param) in enumerate(zip(states, params, strict=True)):
        where = f"state_dict's average {index}"
        expect_like(owner, where, state.get(_AVERAGE), param, _FORMATS[torch.float32].arrays[0])
        if state[_AVERAGE].dtype == torch.bfloat16 and "state" in saved:
            expect_like(
                owner, f"{where}: {_EXTRA.key}", state.get(_EXTRA.key), param, _EXTRA.arrays[0]
            )
        check_number(owner, f"{where}: step", state.get("step"), NON_NEGATIVE)
    return states


def _load(ours: State, theirs: State) -> None:
    ours["step"].fill_(float(theirs["step"]))
    if ours.keys() == theirs.keys() and ours[_AVERAGE].dtype == theirs[_AVERAGE].dtype:
        for key in ours.keys() - {"step"}:
            float32_weights.set_weight(ours[key], {}, theirs[key])
    else:
        whole = (
            float32_weights.widened(theirs[_AVERAGE], theirs)
            if _EXTRA.key in theirs
            else theirs[_AVERAGE]
        )
        float32_weights.set_weight(ours[_AVERAGE], ours, whole)
