"""Inserts *probes*, which call our hook, into the code that Inductor writes for a forward pass.

Anything that is added to a graph can change which operations are fused, and so the bits. Here the
graph is left alone. A probe is a line beside the call of a matrix product or a convolution, written
after all fusion has been settled. That call's input and its result are in memory anyway:

    _smdebug_probe(_smdebug_primals_3, site, buf4)  # the output of the layer before
    extern_kernels.mm(buf4, ..., out=buf5)
    _smdebug_probe(_smdebug_primals_3, site, buf5)

One graph may serve every block of a model, so no full name can be written into it. A probe passes
the id of the call's weight, from which `outputs.py` finds the layer as the code runs.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...rank import patching
from .. import guard

VERSION = 2
"""The version of the generated lines. It is part of the keys of torch's compile caches."""
_CACHE_KEY = VERSION, __name__
"""The generated lines find `probe` by this module's name, so that name is part of the key."""
aten = torch.ops.aten
_PLACES = {
    aten.mm.default: (0, 1, None),
    aten.addmm.default: (1, 2, 0),
    aten.convolution.default: (0, 1, 2),
}
"""For each probed operator, the positions of its input, weight and bias arguments."""
_VIEWS = {aten.view.default, aten.reshape.default, aten._unsafe_view.default}
_SAME_WEIGHT = {aten.permute.default, aten.t.default, torch.ops.prims.convert_element_type.default}
_NOT_IN_NAMES = {"L", "G", "getattr", "_modules", "_orig_mod", "_checkpoint_wrapped_module"}
_FIND_PROBE = (
    "_smdebug_probe = "
    f"getattr(__import__('sys').modules.get({__name__!r}), 'probe', lambda *_: None)"
)
"""Compiled code that is saved, and then loaded without the monitor, must still run."""

probe: Callable[..., None]
"""The hook that the generated code looks up by name. `install` sets it."""
_probed: weakref.WeakKeyDictionary[Any, set[Node]] = weakref.WeakKeyDictionary()
"""For each function that is being written, the nodes that have a probe."""


class ProbeSite(NamedTuple):
    """What is known about a probe at compile time. The generated call passes it as a tuple."""

    trains: bool
    addend: str = ""
    """For a call's result, what has been added to the product: "nothing", "bias" or "other"."""
    module_type: str = ""
    """For a call's input, the type of the layer that produced it.

    That layer's path is the calling layer's, with `up` parts dropped and `down` added.
    """
    up: int = 0
    down: tuple[str, ...] = ()


def install(hook: Callable[..., None]) -> None:
    """Add probes to all code that Inductor generates from here on, and have them call `hook`."""
    global probe
    probe = hook
    patching.apply("torch.inductor_cache_key", _with_names)
    patching.apply("torch.inductor_call", _with_probes)


def _with_names(original: patching.Function) -> patching.Function:
    """Add layers' names to the cache key, so that code is reused only with the right probes."""

    def wrapper(self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(self, gm, *args, **kwargs)
        self.smdebug_stream = repr(_CACHE_KEY)
        with guard.error_guard("naming the layers of a compiled graph"):
            parts = gm.modules() if isinstance(gm, GraphModule) else ()
            graphs = [part.graph for part in parts if isinstance(part, GraphModule)]
            layers = [_innermost(node)[1:] for graph in graphs for node in graph.nodes]
            self.smdebug_stream = repr((_CACHE_KEY, layers))

    return wrapper


def _with_probes(original: patching.Function) -> patching.Function:
    def wrapper(self: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        call = None
        with guard.error_guard("probing a compiled graph"):
            call = _ProbeCall.of(scheduled.node)
            if call:
                call.probe_input()
        result = original(self, scheduled, *args, **kwargs)
        if call:
            with guard.error_guard("probing a compiled graph"):
                call.probe_result()
        return result

    return wrapper


class _ProbeCall:
    """A matrix product or convolution with a weight, around which probes are written."""

    def __init__(self, graph: Any, kernel: Any, weight: Node) -> None:
        self._code = graph.wrapper_code
        self._trains = not graph.is_inference
        self._kernel = kernel
        self._node: Node = kernel.origin_node
        self._weight = weight
        self._input_at, _, self._bias_at = _PLACES[self._node.target]

    @classmethod
    def of(cls, kernel: Any) -> _ProbeCall | None:
        from torch._inductor import config
        from torch._inductor.virtualized import V

        graph = V.graph
        is_plain_python = type(graph.wrapper_code).__name__ == "PythonWrapperCodegen"
        # A replay of a CUDA graph runs no Python, and its pool must hold no memory of ours.
        may_probe = is_plain_python and not graph.is_backward and not config.triton.cudagraphs
        may_probe = may_probe and not patching.is_missing("torch.inductor_cache_key")
        node = kernel.origin_node
        if not may_probe or node is None or node.target not in _PLACES:
            return None
        weight = _argument_behind(node.args[_PLACES[node.target][1]])
        return cls(graph, kernel, weight) if weight else None

    def probe_input(self) -> None:
        source: Any = self._node.args[self._input_at]
        own_call, own_path, _ = _innermost(self._node)
        while source.target in _VIEWS and _innermost(source)[0] == own_call:
            source = source.args[0]
        call, path, module_type = _innermost(source)
        # A value that a layer has made, and that is used outside it, is its output.
        has_left_it = call and call not in self._node.meta.get("nn_module_stack", {})
        if not has_left_it or not own_call or source.op == "placeholder":
            return
        shared = len(commonprefix([own_path, path]))
        site = ProbeSite(self._trains, "", module_type, len(own_path) - shared, path[shared:])
        self._write(source, site, self._kernel.inputs[self._input_at].codegen_reference())

    def probe_result(self) -> None:
        has_addend = self._bias_at is not None and len(self._kernel.inputs) > 2
        addend = "nothing"
        if has_addend:
            bias = _argument_behind(self._node.args[self._bias_at or 0])
            addend = "bias" if bias and bias.meta["val"].dim() == 1 else "other"
        self._write(self._node, ProbeSite(self._trains, addend), self._kernel.get_name())

    def _write(self, node: Node, site: ProbeSite, value: str) -> None:
        lines = self._code.lines
        if self._code not in _probed:
            lines.insert(0, _FIND_PROBE)
        probed = _probed.setdefault(self._code, set())
        name = self._weight.name
        if self._weight not in probed:  # at the top, since the code lets go of what it has used
            lines.insert(0, f"_smdebug_{name} = id(locals().get({name!r}))")
        if node not in probed:
            self._code.writeline(f"_smdebug_probe(_smdebug_{name}, {tuple(site)!r}, {value})")
        probed.update((node, self._weight))


def _argument_behind(node: Any) -> Node | None:
    """The graph input that this node is, apart from transposes and casts, or None."""
    while isinstance(node, Node) and node.target in _SAME_WEIGHT:
        node = node.args[0]
    return node if isinstance(node, Node) and node.op == "placeholder" else None


def _innermost(node: Node) -> tuple[str, tuple[str, ...], str]:
    """The call of a layer that made this node: its key, its path in the graph, and its type."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return "", (), ""
    key, (source, kind) = next(reversed(stack.items()))
    path = tuple(word for word in re.findall(r"\w+", source) if word not in _NOT_IN_NAMES)
    return key, path, getattr(kind, "__name__", str(kind).rpartition(".")[2])
