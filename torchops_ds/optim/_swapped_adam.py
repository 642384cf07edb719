import os
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..meta.call import FLOAT_DTYPES
from ..meta.checks import dtype_text, refuse, shape_text
from ..swap._arguments import PathArgument, encoded_path, whole_number
from ..swap._regions import Layout, Region
from ..swap._store import Store
from ..swap._stream import SMALLEST_BUDGET
from . import _options, _shards
from ._adam import FusedAdam
from ._base import Controls, lasting_tensors
from ._batch import Batch
from ._checkpoint import Checkpoint, State
from ._swapped_op import Link, links
from ._values import Group

_Member = tuple[torch.Tensor, Group]


class SwappedAdam(FusedAdam):
    """`FusedAdam` with its moments and masters in a file. The results are the same, bit for bit.

    A step streams the state through `buffer_bytes` of memory. `state` and `state_dict()` hold
    tensors that map the file. After a step has failed, load a checkpoint before the next.

    Args:
        swap_dir: where the file goes; made if missing, and may be shared. The space is taken at
            once, and given back by `close()`, by leaving a `with` block, or at exit.
        buffer_bytes: the most memory for state in transit.

    The other arguments are `FusedAdam`'s.

    >>> import tempfile
    >>> p = torch.nn.Parameter(torch.ones(2))
    >>> with SwappedAdam([p], lr=0.1, swap_dir=tempfile.gettempdir()) as optimizer:
    ...     p.sum().backward()
    ...     optimizer.step()
    >>> p.detach()
    tensor([0.9000, 0.9000])
    """

    _first_unchecked_batch = 0

    def __init__(
        self,
        params: ParamsT,
        *arguments: Any,
        swap_dir: PathArgument,
        buffer_bytes: int = 128 << 20,
        **options: Any,
    ) -> None:
        directory = os.fsdecode(encoded_path(self._name, "swap_dir", swap_dir))
        budget = whole_number(self._name, "buffer_bytes", buffer_bytes, SMALLEST_BUDGET)
        super().__init__(params, *arguments, **options)
        self._open(Path(directory).absolute(), budget)

    def close(self) -> None:
        """Remove the file and end the threads. An earlier `state_dict()` stays readable."""
        self._close()
        self.state.clear()

    def __enter__(self) -> "SwappedAdam":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "swap": (self._store.directory, self._store.budget)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "swap"})
        if "swap" in state:  # a copy; load_state_dict comes here too
            self._open(*state["swap"])
            self._move_to_files([member for member in self._members() if self.state.get(member[0])])

    @lasting_tensors()
    def _open(self, directory: Path, budget: int) -> None:
        self._store = Store(self._name, directory, budget)
        link = Link(self._store, partial(SwappedAdam._regions_of, weakref.proxy(self)))
        self._token, close = links.issue(link)
        # A compiled graph may hold on to the token.
        self._close = weakref.finalize(self, close)
        layouts = {
            param: self._layout(param, group, {})
            for param, group in self._members()
            if param.requires_grad and not torch.nn.parameter.is_lazy(param)
        }
        try:
            self._store.reserve(layouts)
        except OSError:
            self._close()
            raise

    def _expect_settled(self, action: str) -> None:
        self._store.check_whole()
        self._store.check_files()

    def _members(self) -> list[_Member]:
        return [(param, group) for group in self.param_groups for param in group["params"]]

    def _layout(self, param: torch.Tensor, group: Group, present: State) -> Layout:
        """Moments that exist keep their dtype, as they would in memory."""
        default = _options.moment_dtype(param, group)
        dtypes = {
            name: present[name].dtype if name in present else default for name in self._moment_names
        }
        if _options.has_master(param, group):
            dtypes["master_param"] = torch.float32
        return Layout.like(_shards.local(param), dtypes)

    def _create_state(self, wanted: tuple[tuple[int, ...], ...]) -> None:
        members = []
        for group, indices in zip(self.param_groups, wanted, strict=True):
            for index in indices:
                _options.check_param(self._name, group, index, group["params"][index])
                members.append((group["params"][index], group))
        self._move_to_files(members)
        self._prepare_reports()

    def _gather_state(self, batch: Batch) -> None:
        batch.steps = [self.state[param]["step"] for param in batch.owners]
        if not torch.compiler.is_compiling():
            self._store.check_whole()
            if not all(self._is_in_file(param, batch.group) for param in batch.owners):
                raise KeyError  # so that every batch has its space before the first is stepped

    def _update(self, batches: list[Batch], controls: Controls) -> None:
        for batch in batches:
            numbers = [batch.first_number + index for index in batch.indices]
            batch.run(partial(_step, self._token, numbers), self._options_of(batch, controls))

    def _regions_of(self, numbers: Sequence[int]) -> list[Region]:
        """For the op's kernel, which also runs where a compiled step has skipped all else."""
        everyone = self._members()
        members = [everyone[number] for number in numbers]
        self._move_to_files(members)
        return [self._store.regions[param] for param, _ in members]

    def _is_in_file(self, param: torch.Tensor, group: Group) -> bool:
        """See Note [State is a view of the file]."""
        region, state = self._store.regions.get(param), self.state[param]
        return (
            region is not None
            and region.layout.shape == _shards.local(param).shape
            and ("master_param" in region.offsets) == _options.has_master(param, group)
            and _holds(region, state)
        )

    @lasting_tensors()
    def _move_to_files(self, members: Iterable[_Member]) -> None:
        self._store.check_whole()
        strays = [member for member in members if not self._is_in_file(*member)]
        layouts = {param: self._layout(param, group, self.state[param]) for param, group in strays}
        self._place(layouts, self.state)
        for param in layouts:
            state = self.state[param]
            state.setdefault("step", torch.zeros((), dtype=torch.float32, device=param.device))
            state.update(self._views(param))

    def _restore_states(
        self, groups: list[Group], found: list[dict[torch.Tensor, State]]
    ) -> dict[torch.Tensor, State]:
        self._store.check_open()
        saved = {param: state for states in found for param, state in states.items()}
        if self._store.spoiled:
            self._drop_spoiled_state(saved.values())
        layouts = {
            param: self._layout(param, group, {})
            for group, states in zip(groups, found, strict=True)
            for param in states
        }
        # A distributed checkpoint is read into the live state, which then needs no second file.
        regions = self._store.regions
        if not all(
            p in regions and regions[p].layout == layout and _holds(regions[p], saved[p])
            for p, layout in layouts.items()
        ):
            self._place(layouts, saved)
        restored = {}
        for param, state in saved.items():
            step = torch.tensor(state["step"], dtype=torch.float32, device=param.device)
            extras = {key: value for key, value in state.items() if key != "master_param"}
            restored[param] = {**extras, "step": step, **self._views(param)}
        return restored

    def _install(self, checkpoint: Checkpoint, **attributes: Any) -> None:
        super()._install(checkpoint, **attributes)
        regions = self._store.regions
        self._store.regions = {param: regions[param] for param in regions if param in self.state}
        self._store.spoiled = False

    def _drop_spoiled_state(self, saved: Iterable[State]) -> None:
        """It is worth nothing, and the checkpoint may need its space."""
        if any(self._store.maps(_shards.local(state["exp_avg"])) for state in saved):
            got = "the live state, which the failed step has changed"
            refuse(self._name, "state_dict", "a checkpoint that was saved or copied", got)
        self.state.clear()
        self._store.remove_files()

    def _place(self, layouts: dict[torch.Tensor, Layout], states: dict[Any, State]) -> None:
        """Copy these parameters' states to new regions."""
        if layouts:
            values = {p: self._first_values(p, layout, states[p]) for p, layout in layouts.items()}
            self._store.place(layouts, values)

    def _views(self, param: torch.Tensor) -> State:
        region = self._store.regions[param]
        return {name: _shards.spread_like(param, region.view(name)) for name in region.offsets}

    def _first_values(self, param: torch.Tensor, layout: Layout, source: State) -> State:
        source = {"master_param": param, **source}
        values = {name: source[name] for name in layout.dtypes if name in source}
        allowed = FLOAT_DTYPES[-1:] if param.dtype == torch.float64 else FLOAT_DTYPES[:-1]
        for name, value in values.items():
            if _shards.is_sharded(param) and _shards.is_sharded(value):
                value = values[name] = _shards.local_grad(param, value.detach())
            if value.shape != layout.shape:
                expected = f"shape {shape_text(layout.shape)} (like its parameter)"
                refuse(self._name, f"state[{name!r}]", expected, shape_text(value.shape))
            if layout.dtypes[name] not in allowed:
                expected = f"a dtype that suits a {dtype_text(param.dtype)} parameter"
                refuse(self._name, f"state[{name!r}]", expected, dtype_text(value.dtype))
        return values


def _step(*arguments: Any, master_params: None, **options: Any) -> None:
    torch.ops.deepspeed._swapped_adam_.default(*arguments, **options)


def _holds(region: Region, state: State) -> bool:
    arrays = (
        name in state and region.holds(name, _shards.local(state[name])) for name in region.offsets
    )
    return "step" in state and all(arrays)
