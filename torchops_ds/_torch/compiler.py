"""Dynamo and Inductor."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .tensors import example_values

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_GRAPHS = 128
"""Of one kernel, which has one for each setting of its flags."""


def never_traced(function: Function) -> Function:
    """torch.compiler.disable, with its second-long import put off until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def run_while_tracing(method: Function) -> Function:
    """Make Dynamo run a method once, for real, instead of tracing it.

    This is torch.compiler.assume_constant_result without its second-long import. Torch's own hook
    for optimizers, `_init_group`, breaks the graph if backward ran in the same one.
    """

    def marked(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError(
                f"torchops_ds cannot compile a step under torch {torch.__version__}, whose Dynamo "
                "ignores `_dynamo_marked_constant`. Leave the step out of the graph."
            )
        return method(*arguments)

    # Dynamo keeps the result under this name.
    marked.__name__ = method.__name__
    marked._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return marked  # type: ignore[return-value]


def mark_static_address(tensor: torch.Tensor) -> None:
    """CUDA graphs update only such inputs in place. Another tensor is recorded, not compiled."""
    torch._dynamo.mark_static_address(tensor, guard=False)


class TracedFrame:
    """The function that Dynamo is tracing now."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._tracer: Any = InstructionTranslator.current_tx()
        self.identity = self._tracer.speculation_log
        """The same object when tracing has restarted."""

    def has_changed_objects(self) -> bool:
        """Whether it has assigned to an object. Dynamo holds that back until the graph has run."""
        effects = self._tracer.output.side_effects
        return any(v.source and effects.is_modified(v) for v in effects.id_to_variable.values())

    def wants_cuda_graphs(self) -> bool:
        backend = self._tracer.output.compiler_fn
        options: Any = getattr(backend, "get_compiler_config", dict)()
        named = getattr(backend, "compiler_name", "") == "cudagraphs"
        return named or bool(options and options.get("triton.cudagraphs"))

    def restart_if(self, objects_to: Callable[[list[object]], bool]) -> None:
        """After tracing, ask about the graph's inputs."""

        def finalize(_: Any) -> None:
            inputs = self._tracer.output.graphargs
            if objects_to([each.example for each in inputs if each.source]):
                self.identity.clear()  # the next trace takes another way
                raise torch._dynamo.exc.RestartAnalysis

        self._tracer.output.add_graph_finalizer(finalize)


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


def _inductor_with_scalars_apart(module: torch.fx.GraphModule, _: list[Any]) -> Any:
    """Inductor would work out `beta**step` anew for every few elements. So a first graph, which
    runs eagerly, has all that depends on scalars alone, and the second gets its results."""
    first, second = torch.fx.Graph(), torch.fx.Graph()
    scalars: dict[torch.fx.Node, torch.fx.Node] = {}
    in_second: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        is_scalar = isinstance(value, torch.Tensor) and value.dim() == 0
        if node.op == "placeholder":
            given, in_second[node] = first.placeholder(node.name), second.placeholder(node.name)
            if is_scalar:
                scalars[node] = given
        elif is_scalar and node.all_input_nodes and set(node.all_input_nodes) <= scalars.keys():
            scalars[node] = first.node_copy(node, scalars.__getitem__)
    computed = [node for node in scalars if node not in in_second]
    handed_on = [node for node in computed if not node.users.keys() <= scalars.keys()]
    first.output([scalars[node] for node in handed_on])
    in_second.update({node: second.placeholder(node.name) for node in handed_on})
    for node in module.graph.nodes:
        if node.op != "placeholder" and node not in scalars:
            in_second[node] = second.node_copy(node, in_second.__getitem__)
    before = torch.fx.GraphModule(module, first).forward
    inputs = [*module.graph.find_nodes(op="placeholder"), *handed_on]
    examples = [node.meta["example_value"] for node in inputs]
    rest = torch._dynamo.lookup_backend("inductor")(torch.fx.GraphModule(module, second), examples)
    return lambda *arguments: rest(*arguments, *before(*arguments))


class CompilationError(Exception):
    """Nothing of the function has run."""


@contextlib.contextmanager
def _as_a_kernel() -> Iterator[None]:
    dynamo = torch._dynamo
    try:
        with (
            dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
            # An op's kernel runs below this key, which tracing needs.
            torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
        ):
            yield
    except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
        raise CompilationError(" ".join(str(error).strip().splitlines()[:2])) from error


def compile_with_dynamic_rows(
    function: Callable[..., Any], is_a_kernel: bool = False
) -> Callable[..., Any]:
    """The result takes the tensors whose first size varies, and then `function`'s arguments.

    A kernel is one graph that rounds where eager code would, or else raises CompilationError. Its
    scalars stay in that graph, as on a GPU each op apart would cost a launch.
    """
    how: dict[str, Any] = {"backend": _inductor_with_scalars_apart}
    if is_a_kernel:
        how = {"fullgraph": True, "options": {"emulate_precision_casts": True}}
        # Dynamo keeps the graphs on the code, so this one gets a copy.
        function = types.FunctionType(function.__code__.replace(), function.__globals__)
    compiled = torch.compile(function, dynamic=False, **how)

    def run(varying: list[torch.Tensor], *arguments: Any) -> Any:
        for tensor in varying:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with _as_a_kernel() if is_a_kernel else contextlib.nullcontext():
            result = compiled(*arguments)
        # Compiling it leaves names of floats there. The next graph would take its own floats of
        # those names for constants, and so be compiled anew for each value of a schedule.
        torch._dynamo.symbolic_convert.TensorifyState.clear()
        return result

    return run
