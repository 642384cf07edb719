"""Every private name of torch that this package relies on. tests/test_torch_internals.py pins
what each must do, so that a change in torch shows up in one place."""

import re
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def parse_schema(schema: str) -> Any:
    return torch._C.parse_schema(schema)


def find_schema(qualified_name: str) -> Any | None:
    schemas = torch._C._jit_get_schemas_for_operator(qualified_name)
    return next((schema for schema in schemas if not schema.overload_name), None)


def has_kernel(qualified_name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)


def kernel_source(qualified_name: str, device: torch.device) -> str:
    """The file that registered the kernel which tensors on `device` reach; empty if unknown."""
    key = torch._C._dispatch_key_for_device(device.type)
    table = torch._C._dispatch_dump_table(qualified_name)
    match = re.search(rf"^{key}: registered at (.*?):\d+", table, re.MULTILINE)
    return match[1] if match else ""


def argument_defaults(op: Any) -> dict[str, Any]:
    """Every argument, in order; None where it has no default."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that the op's schema marks as mutated."""
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def below_inplace_or_view() -> Any:
    """A context in which ops bump no version counters."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def redispatch_below_inplace_or_view(op: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    with below_inplace_or_view():
        return op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args, **kwargs)


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, fake ones included."""
    return tensor.untyped_storage()._cdata


def example_values(numbers: Sequence[Any]) -> list[Any] | None:
    """The values that symbolic numbers have in the call being traced; None if data decides one."""
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    values = [number.node.hint if isinstance(number, symbolic) else number for number in numbers]
    return None if None in values else values


def is_flattened_by_fsdp1(param: torch.Tensor) -> bool:
    """Such a parameter is one rank's piece of a tensor, and looks like a whole one."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def _calling_frame(module_name: str, function_name: str | None = None) -> FrameType | None:
    if module_name not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (
            function_name in (None, frame.f_code.co_name)
            and frame.f_globals.get("__name__") == module_name
        ):
            return frame
    return None


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is now building its optimizer, if one is."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    frame = _calling_frame(module, "_init_local_optimizer")
    return frame and frame.f_locals["self"]


def is_making_state_for_a_checkpoint() -> bool:
    """torch.distributed.checkpoint does that by a step with zeros, on ranks that have no state."""
    return bool(_calling_frame("torch.distributed.checkpoint.state_dict", "_init_optim_state"))


def is_within_a_distributed_checkpoint() -> bool:
    """Whether `get_state_dict`, or one of its relatives, is the caller."""
    return bool(_calling_frame("torch.distributed.checkpoint.state_dict"))


def _frame_of_set_state_dict() -> FrameType | None:
    return _calling_frame("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict")


def is_within_set_state_dict() -> bool:
    """It asks for a `state_dict` to lay a full checkpoint over."""
    return bool(_frame_of_set_state_dict())


def is_loading_a_broadcast() -> bool:
    """Whether `set_state_dict` is the caller, with `broadcast_from_rank0` and other ranks."""
    frame = _frame_of_set_state_dict()
    asked = frame is not None and frame.f_locals["info"].broadcast_from_rank0
    return asked and torch.distributed.get_world_size() > 1


def load_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those to run before `load_state_dict`, and those after."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def has_step_pre_hooks(optimizer: Any) -> bool:
    shared = sys.modules[torch.optim.Optimizer.__module__]._global_optimizer_pre_hooks
    return bool(optimizer._optimizer_step_pre_hooks or shared)


def is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.compiled_autograd_enabled


def function_of(node: Any) -> Any:
    """The `torch.autograd.Function` that made a node of a graph, if one did."""
    return getattr(type(node), "_forward_cls", None)


def saved_factor(product: Any) -> Any:
    """What a `MulBackward0` has saved of its second operand. No unpack hook runs."""
    return product._raw_saved_other.data


def is_sparse_lookup(embedding: Any) -> bool:
    return embedding._saved_sparse


def is_within_torchs_clipping() -> bool:
    return bool(_calling_frame("torch.nn.utils.clip_grad"))


def loss_scale_of(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def keep_schedulers_from_wrapping(step: Function) -> Function:
    """A scheduler wraps `step` to see that it ran first, in a function that Dynamo refuses."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


class OptimizerProtocols:
    """Class attributes that torch looks for on an optimizer."""

    # Stands in for the scheduler's wrapper, which would set it.
    _opt_called = True
    # GradScaler then leaves unscaling and skipping to `step`, through grad_scale and found_inf.
    _step_supports_amp_scaling = True


SCALES_IN_STEP = "_step_supports_amp_scaling"


def run_while_tracing(method: Function) -> Function:
    """Make Dynamo run a method once, for real, instead of tracing it.

    This is torch.compiler.assume_constant_result without its second-long import. Torch's own hook
    for optimizers, `_init_group`, breaks the graph if backward ran in the same one.
    """
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method


def mark_static_address(tensor: torch.Tensor) -> None:
    """CUDA graphs update only such inputs in place. Another tensor is recorded, not compiled."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def mark_length_dynamic(vector: torch.Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(vector, 0)


def is_intercepted() -> bool:
    """Whether a tracer or another mode sees each op that is called."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def unintercepted() -> Any:
    """A context in which ops run on real tensors, unseen by such modes."""
    return torch.utils._python_dispatch._disable_current_modes()


def share_as_part_of(part: Any, whole: Any, offset: int) -> None:
    """Let torch.multiprocessing send a slice of a CUDA storage, which it takes for an allocation."""
    size = part.nbytes()

    def share() -> tuple[Any, ...]:
        device, handle, _, start, *counters = whole._share_cuda_()
        return (device, handle, size, start + offset, *counters)

    part._share_cuda_ = share


def is_partitioned_by_zero_3(param: torch.Tensor) -> bool:
    """DeepSpeed leaves such a parameter empty between its uses."""
    return hasattr(param, "ds_shape")


class TracedFrame:
    """The function that Dynamo is tracing now."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._tracer: Any = InstructionTranslator.current_tx()
        self.identity = self._tracer.speculation_log
        """The same object when tracing has restarted."""

    def has_changed_objects(self) -> bool:
        """Dynamo holds such changes back until the graph has run."""
        effects = self._tracer.output.side_effects
        return any(v.source and effects.is_modified(v) for v in effects.id_to_variable.values())

    def wants_cuda_graphs(self) -> bool:
        backend = self._tracer.output.compiler_fn
        options: Any = getattr(backend, "get_compiler_config", dict)()
        named = getattr(backend, "compiler_name", "") == "cudagraphs"
        return named or bool(options and options.get("triton.cudagraphs"))

    def restart_if(self, objects_to: Callable[[dict[str, Any]], bool]) -> None:
        """After tracing, ask about the graph's inputs, by the expressions that give them."""

        def finalize(_: Any) -> None:
            inputs = self._tracer.output.graphargs
            if objects_to({each.source.name: each.example for each in inputs if each.source}):
                self.identity.clear()  # the next trace takes another way
                raise torch._dynamo.exc.RestartAnalysis

        self._tracer.output.add_graph_finalizer(finalize)


def dtensor_like(
    param: Any, local: torch.Tensor, shape: tuple[int, int] | None = None
) -> torch.Tensor:
    """`DTensor.from_local` would move `local` to the mesh's device."""
    from torch.distributed.tensor import DTensor

    spec = param._spec
    described = spec.tensor_meta._replace(dtype=local.dtype)
    if shape is not None:
        described = described._replace(shape=torch.Size(shape), stride=(shape[1], 1))
    return DTensor(local, type(spec)(spec.mesh, spec.placements, described), requires_grad=False)


def shard_of(dtensor: Any) -> torch.Tensor:
    """The tensor itself, where `to_local` may give an alias."""
    return dtensor._local_tensor


def version(tensor: torch.Tensor) -> int:
    """Grows with each change in place, other than one made through `.data`."""
    return tensor._version


def never_traced(function: Function) -> Function:
    """torch.compiler.disable, with its second-long import put off until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


# Before 2.13, Inductor adds the storage offset twice when it copies a graph input for an op.
INDUCTOR_MISPLACES_VIEWS = torch.__version__ < "2.13.0a0"


def inductor_is_copying_an_offset_input() -> bool:
    """Whether Inductor is now lowering a graph that copies an input with a storage offset."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    module = virtualized and getattr(virtualized.V.graph, "module", None)
    if not module:
        return False
    aten = torch.ops.aten
    return any(
        node.args[0].op == "placeholder"
        and example_values([node.args[0].meta["val"].storage_offset()]) != [0]
        and any(user.target is aten.clone.default for user in node.users)
        for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default)
    )
