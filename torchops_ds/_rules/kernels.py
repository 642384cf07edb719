"""Takes a batch through the store to an op in `torch.ops.deepspeed`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._declarations import KERNELS, LIST_OPS, OPS, Kernel
from .._state import random_bits
from .._state.buffers import buffers_of
from .._state.codecs import Array, Floats
from .._state.codecs.base import blocks_of
from .._stores.memory import Store
from .._stores.task import Part
from .._torch.dispatcher import below_inplace_or_view
from . import unfinished
from .batch import Batch, Controls, scalars_on
from .on_device import with_state_on_the_device
from .rule import Kind, Rule, Stage

Function = Callable[[Controls, Batch], Tensor | None]
"""Updates a batch in place. Its result, if any, has a row for each parameter."""


class Step(NamedTuple):
    """What all stages of one step share."""

    store: Store
    controls: Controls

    def run(self, function: Function, batches: list[Batch], on_the_device: bool = False) -> None:
        """Call `function` on each batch, whole or part by part, as the store sees fit.

        With `on_the_device`, offloaded state goes to the weights, and not the weights to it.
        """
        if on_the_device and self.store.offloads:
            function = functools.partial(with_state_on_the_device, function)
        tasks = [_BatchTask(function, self.controls, each, on_the_device) for each in batches]
        for batch, result in zip(batches, self.store.run(tasks), strict=True):
            batch.passed = result

    def run_op(self, name: str | None, batches: list[Batch], on_the_device: bool = False) -> None:
        """`name` is that of a list op, or None for each batch's own rule's op."""
        self.run(functools.partial(call_op, name), batches, on_the_device)

    def marking_on_failure(self, batches: list[Batch]) -> AbstractContextManager[None]:
        """A context in which an error leaves the step of these batches marked as half done."""
        # A store on the host knows by itself whether a step has begun.
        counts = [] if self.store.on_host else [count for each in batches for count in each.steps]
        return unfinished.marking_on_failure(counts)


def op_stage(kind: Kind, name: str | None) -> Stage:
    return Stage(kind, lambda step, batches: step.run_op(name, batches))


WHOLE_OP = (op_stage(Kind.ELEMENTWISE, None),)
"""The stages of a batch that its rule's op can take."""


def rule_of_kernel(name: str) -> Rule:
    """The rule that is one pass of a kernel in csrc/ops/rules."""
    kernel = KERNELS[name]
    return Rule(name, buffers_of(kernel), kernel.inputs, WHOLE_OP, kernel, kernel.op)


class _BatchTask:
    """A batch as a store sees it. See Task in _stores/task.py."""

    def __init__(
        self, function: Function, controls: Controls, batch: Batch, on_the_device: bool
    ) -> None:
        self._function, self._controls, self._batch = function, controls, batch
        self.runs_on_the_device = on_the_device
        self._specs = [array for codec in batch.codecs.values() for array in codec.arrays]
        self.block = batch.block
        has_own_shape = any([array.shape is not None for array in self._specs])
        self.needs_whole_members = has_own_shape or batch.rule.has(Kind.REDUCE)

    def members(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        batch = self._batch
        for param, grad, *arrays in zip(
            batch.params, batch.grads, *self._large(batch), strict=True
        ):
            yield [param, grad], [array for array in arrays if array is not None]

    def run(self, parts: Sequence[Part] | None = None) -> Tensor | None:
        return self._function(self._controls, self._batch if parts is None else self._cut(parts))

    def _large(self, batch: Batch) -> list[list[Any]]:
        """The lists of the arrays that have the parameters' shapes."""
        arrays = [batch.arrays[array.key] for array in self._specs if not array.is_small()]
        return [*arrays, batch.low_bits] if batch.low_bits else arrays

    def _cut(self, parts: Sequence[Part]) -> Batch:
        batch = self._batch.take([part.member for part in parts])
        large, in_blocks = self._large(batch), [each for each in self._specs if each.block > 1]
        for i, part in enumerate(parts):
            batch.params[i], batch.grads[i] = part.tensors
            for arrays, array in zip(large, part.arrays, strict=False):
                arrays[i] = array
            run = slice(part.position, part.position + part.tensors[0].numel())
            for spec in in_blocks:
                batch.arrays[spec.key][i] = batch.arrays[spec.key][i][blocks_of(run, spec.block)]
            if batch.rounding_keys:
                batch.rounding_keys[i] = random_bits.key_moved_on(batch.rounding_keys[i], run.start)
            if not part.last:  # a count advances with its parameter's last part
                batch.steps[i] = batch.steps[i].clone()
        return batch


def call_op(name: str | None, controls: Controls, batch: Batch) -> Tensor | None:
    """Call the public op where it can take the batch, as a vendor may have a kernel for that."""
    name = name or batch.rule.op
    assert name is not None
    if not batch.is_native():
        return _call_on_floats(name, controls, batch)
    # An op that is written in Python takes any batch, and the arguments of its whole rule.
    is_declared = name in LIST_OPS
    kernel: Any = OPS[name].rule if is_declared else batch.rule.kernel
    inputs = kernel.inputs if is_declared else batch.rule.inputs
    scalars = [batch.inputs[each.name] for each in inputs if each.kind == "scalar"]
    others = {each.name: batch.inputs[each.name] for each in inputs if each.kind != "scalar"}
    sums = [] if batch.passed is None else [batch.passed]
    states, options = _state_arguments(kernel, batch)
    options.update(scalars_on(batch.params[0].device, controls), maximize=batch.inputs["maximize"])
    statistics = _statistics(batch) if kernel.factored or not is_declared else []
    if batch.needs_private_op and is_declared:
        op, numbers = torch.ops.deepspeed._list_step_.default, [float(x) for x in others.values()]
        tensors = [batch.params, batch.grads, _joined(states), batch.steps]
        arguments = [LIST_OPS.index(name), *tensors, scalars, numbers, *sums]
        options["statistics"] = statistics or None
    else:
        op = getattr(torch.ops.deepspeed, name).default
        written = [*states, statistics] if kernel.factored else states
        arguments = [batch.params, batch.grads, *written, batch.steps, *scalars, *sums]
        options.update(others if is_declared else {**others, "statistics": statistics or None})
    if torch.compiler.is_compiling():
        result = op(*arguments, **options)
    else:
        # Bumping versions here spares the lists a second trip between Python and C++, and doing it
        # first finds the tensors in the cache, which the step then flushes.
        written = [
            batch.params,
            *states,
            batch.steps,
            options["master_params"],
            options.get("scales") or [],
            statistics,
        ]
        for each in (
            written if batch.params is batch.whole_params else [*written, batch.whole_params]
        ):
            torch.autograd.graph.increment_version(each or [])
        with below_inplace_or_view():
            result = op(*arguments, **options)
    return result if kernel.measure_op else None


def check(batch: Batch, controls: Controls, gate: Tensor, host_state: bool) -> None:
    """Raise what the batch's op would, and change nothing. There need be no gradients yet."""
    kernel = batch.rule.kernel
    scalars = [batch.inputs[each.name] for each in kernel.inputs if each.kind == "scalar"]
    states, options = _state_arguments(kernel, batch)
    options.update(scalars_on(batch.place.device, controls), stochastic_rounding=batch.stochastic)
    if not (is_native := batch.is_native()):
        options["scales"] = None
    if kernel.factored and batch.place.sharding is None:  # else they are not the shards'
        options["statistics"] = _statistics(batch)
    lists = batch.params, batch.grads or None, _joined(states) if is_native else None, batch.steps
    op = torch.ops.deepspeed._check_step_.default
    op(gate, kernel.number, *lists, scalars, host_state=host_state, **options)


def _joined(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for each in lists for tensor in each]


def _statistics(batch: Batch) -> list[Tensor]:
    """The buffers that have shapes of their own, parameter by parameter."""
    keys = [codec.key for codec in batch.codecs.values() if codec.arrays[0].shape is not None]
    return [batch.arrays[key][i] for i in range(len(batch.params)) for key in keys]


def _state_arguments(kernel: Kernel, batch: Batch) -> tuple[list[list[Tensor]], dict[str, Any]]:
    """A list for each of the kernel's states, and the keywords that go with them."""
    codecs = [batch.codecs[name] for name in kernel.states]
    low_bits = [each for each in batch.low_bits or [] if each is not None]
    options: dict[str, Any] = {"master_params": low_bits or None}
    options["rounding_keys"] = batch.rounding_keys
    if batch.needs_private_op:
        scales = _joined([batch.arrays[each.key] for codec in codecs for each in codec.arrays[1:]])
        options.update(scales=scales or None, stochastic_rounding=batch.stochastic)
    return [batch.arrays[codec.key] for codec in codecs], options


def _call_on_floats(name: str, controls: Controls, batch: Batch) -> Tensor | None:
    """For a codec that the kernels do not know: decode, step and encode one tensor at a time."""
    results = []
    for one in (batch.take([position]) for position in range(len(batch.params))):
        assert one.rounding_keys is not None
        stored = {
            n: [one.arrays[a.key][0] for a in codec.arrays] for n, codec in one.codecs.items()
        }
        floats = {n: [codec.decode(stored[n])] for n, codec in one.codecs.items()}
        count = random_bits.next_count(one.steps[0])
        bits = random_bits.draw(one.params[0].contiguous(), one.rounding_keys[0], count)
        codecs = {
            n: Floats(Array(n, torch.float32, shape=codec.arrays[0].shape))
            for n, codec in one.codecs.items()
        }
        results.append(call_op(name, controls, one.changed(codecs=codecs, arrays=floats)))
        for n, codec in one.codecs.items():
            for array, new in zip(stored[n], codec.encode(floats[n][0], bits), strict=True):
                array.copy_(new)
    return None if results[0] is None else torch.cat(results)  # type: ignore[arg-type]
