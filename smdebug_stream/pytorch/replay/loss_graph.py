"""Finds the operator that made a NaN in a loss that the script computes outside any module.

Such code can't be called again. But its autograd graph names each operator, and holds most of
their arguments or results. So the graph is copied as the backward pass begins, and searched if the
loss or the gradients turn out not to be finite.

A node knows its source line only under autograd's anomaly mode, which is slow. So that mode is on,
without its checks, only from a model's return to the backward pass, and only in the first step
and after a graph of a new shape. Later graphs of the same shape are taken to have the same lines.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..tensors.dtypes import PLAIN
from .dispatch_mode import (
    FINITE,
    NOT_THE_SCRIPTS,
    NonFiniteOrigin,
    OperatorSite,
    bad_samples,
    state_of,
)

MAX_OPERATORS = 32
MAX_KEPT_BYTES = 4 << 20
"""A larger saved tensor is not kept through the backward pass, which would have freed it."""
MAX_LESSONS = 8
"""The limit on steps in which lines are learned."""
MAX_LINES_SEARCHED = 200
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")
"""These and the element-wise operators are safe to run again with made-up arguments."""
_SPELLINGS = {"div": "/", "mul": r"(?<!\*)\*(?!\*)", "pow": r"\*\*", "nll_loss": "cross_entropy"}
_FRAME = re.compile(r'File "(.*)", line (\d+)')

Line = tuple[str, int]


class LossOperator(NamedTuple):
    """A copy of one autograd node, which stays usable after the backward pass."""

    node: str
    """The node's class, such as "LogBackward0"."""
    number: int
    saved: dict[str, Any]
    """Its saved arguments and results, by their names in the operator's schema."""
    inputs: list[int]
    """The numbers of the nodes that made its arguments."""

    @property
    def name(self) -> str:
        words = re.findall(r"[A-Z][a-z\d]*", self.node.partition("Backward")[0])
        return "_".join(words).lower().replace("2_d", "2d")


class LossGraph(NamedTuple):
    """The operators between the models' outputs and a loss, in the order in which they ran."""

    operators: list[LossOperator]
    lines: Sequence[Line | None]
    """Each operator's source line. It is empty for a graph whose shape is new."""

    def origin(
        self, backward: bool, batch: int, span: tuple[Line, Line]
    ) -> tuple[NonFiniteOrigin, bool] | None:
        """Find the operator that made the non-finite values, and say whether its line is known.

        `span` has the lines that called the model and began the backward pass. If the operator's
        own line is not known, the origin has the second of those.
        """
        with torch.no_grad():
            found = _in_backward(self.operators) if backward else _in_forward(self.operators)
        if found is None:
            return None
        operator, values = found
        index = [each.number for each in self.operators].index(operator.number)
        known = self.lines[index] if self.lines else None
        line = known or _only_mention(operator.name, *span)
        is_bad = values.isnan() if values.isnan().any() else values.isinf()
        site = OperatorSite(operator.name, *(line or span[1]), None)
        samples = bad_samples(is_bad, batch)
        return NonFiniteOrigin(operator.number, site, backward, samples, []), line is not None


class LossGraphs:
    """Copies each loss's graph, and learns the source lines of each shape of graph."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, ...], list[Line | None]] = {}
        self._wants_lines = True
        self._lessons: set[int] = set()
        """The steps in which anomaly mode was turned on."""
        self._checked_nans: bool | None = None
        """The script's own setting of anomaly mode's checks, while it may need to be put back."""

    def model_returns(self, step: int) -> None:
        has_room = step in self._lessons or len(self._lessons) < MAX_LESSONS
        if self._wants_lines and has_room and not torch.is_anomaly_enabled():
            self._lessons.add(step)
            self._checked_nans = torch.is_anomaly_check_nan_enabled()
            torch.set_anomaly_enabled(True, False)

    def stop_learning(self, for_good: bool = False) -> None:
        """Turn anomaly mode off, unless the script has set it since.

        A `with` block of the script's may put our setting back as it ends. So this is called again,
        `for_good`, as the step ends.
        """
        if self._checked_nans is None:
            return
        if torch.is_anomaly_enabled() and not torch.is_anomaly_check_nan_enabled():
            torch.set_anomaly_enabled(False, self._checked_nans)
        if for_good:
            self._checked_nans = None

    def copy(self, losses: Iterable[torch.Tensor], models: list[range], whole: bool) -> LossGraph:
        """Copy the nodes that are in none of `models`. With `whole`, keep tensors of any size."""
        nodes: dict[int, Any] = {}
        queue = [each.grad_fn for each in losses]
        for node in queue:
            if node is None or not node.next_functions or len(nodes) == MAX_OPERATORS:
                continue
            number = node._sequence_nr()
            if number not in nodes and not any(number in made for made in models):
                nodes[number] = node
                queue += [each for each, _ in node.next_functions]
        ordered = sorted(nodes.items())
        operators = [_copy_of(node, number, whole) for number, node in ordered]
        shape = tuple(each.node for each in operators)
        if shape not in self._lines and self._checked_nans is not None:
            self._lines[shape] = [_line_of(node) for _, node in ordered]
        self._wants_lines = shape not in self._lines
        return LossGraph(operators, self._lines.get(shape, ()))


def _copy_of(node: Any, number: int, whole: bool) -> LossOperator:
    saved = {}
    for name, attribute, raw in _saved_by(node.__class__):
        # Reading a tensor would run its unpack hook, as of a checkpoint. An older torch can't tell.
        if raw and getattr(getattr(node, raw), "unpack_hook", not whole):
            continue
        try:
            value = getattr(node, attribute)
        except RuntimeError:  # it was changed in place, or freed: the backward pass will say so
            continue
        if not isinstance(value, torch.Tensor):
            saved[name] = value
        elif type(value) in PLAIN and value.layout == torch.strided and not value.is_nested:
            if whole or value.nbytes <= MAX_KEPT_BYTES:
                saved[name] = value
    inputs = [each._sequence_nr() for each, _ in node.next_functions if each is not None]
    return LossOperator(type(node).__name__, number, saved, inputs)


@functools.cache
def _saved_by(kind: type) -> list[tuple[str, str, str]]:
    """For each value that such a node saves: its name, its attribute, and a tensor's raw one."""
    found = [each for each in dir(kind) if each.startswith("_saved_")]
    raw = [f"_raw{each}" if hasattr(kind, f"_raw{each}") else "" for each in found]
    return list(zip((each.removeprefix("_saved_") for each in found), found, raw, strict=True))


def _line_of(node: Any) -> Line | None:
    frames = (_FRAME.search(text) for text in reversed(node.metadata.get("traceback_", ())))
    lines = ((frame[1], int(frame[2])) for frame in frames if frame)
    return next((line for line in lines if not line[0].startswith(NOT_THE_SCRIPTS)), None)


def _only_mention(operator: str, first: Line, last: Line) -> Line | None:
    """The one line between these two that spells the operator, if there is exactly one."""
    if first[0] != last[0] or last[1] - first[1] > MAX_LINES_SEARCHED:
        return None
    spelt = re.compile("|".join([rf"\b{operator}_?\(", *filter(None, [_SPELLINGS.get(operator)])]))
    numbers = range(first[1], last[1] + 1)
    codes = {number: linecache.getline(first[0], number).partition("#")[0] for number in numbers}
    found = [number for number, code in codes.items() if spelt.search(code)]
    return (first[0], found[0]) if len(found) == 1 else None


def _in_forward(operators: list[LossOperator]) -> tuple[LossOperator, torch.Tensor] | None:
    """The first operator with a non-finite result that no later one is known to have dropped."""
    origins: dict[int, tuple[LossOperator, torch.Tensor]] = {}
    for operator in operators:
        result, is_exact = _result_of(operator)
        is_bad = result is not None and state_of(result) != FINITE
        inherited = [origins[each] for each in operator.inputs if each in origins]
        if inherited and (is_bad or not is_exact):
            origins[operator.number] = min(inherited, key=lambda each: each[0].number)
        elif result is not None and is_bad:
            origins[operator.number] = operator, result
    return origins.get(operators[-1].number) if operators else None


def _in_backward(operators: list[LossOperator]) -> tuple[LossOperator, torch.Tensor] | None:
    """The last operator whose derivative is not finite, since the backward pass meets it first."""
    for operator in reversed(operators):
        saved = operator.saved
        if operator.name == "sqrt" and "result" in saved:
            saved = {"self": saved["result"].square().requires_grad_()}
        own = {name: _as_leaf(value) for name, value in saved.items() if name != "result"}
        sources = [each for each in own.values() if getattr(each, "requires_grad", False)]
        with torch.enable_grad():
            result, _ = _run_again(operator.name, own)
            if result is None or not result.requires_grad:
                continue
            gradients = torch.autograd.grad(result.sum(), sources, allow_unused=True)
        for gradient in gradients:
            if gradient is not None and state_of(gradient) != FINITE:
                return operator, gradient
    return None


def _as_leaf(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value


def _result_of(operator: LossOperator) -> tuple[torch.Tensor | None, bool]:
    """The operator's result, if it can be had, and whether it is the very one that the job had."""
    saved = operator.saved
    if isinstance(saved.get("result"), torch.Tensor):
        return saved["result"], True
    is_mean_of_nothing = operator.name == "mean" and saved.get("self_sym_numel") == 0
    if operator.name.startswith("nll_loss") and saved.get("reduction") == 1:
        is_mean_of_nothing = "total_weight" in saved and not saved["total_weight"].any()
    if is_mean_of_nothing:
        return torch.tensor(math.nan), True
    return _run_again(operator.name, saved)


def _run_again(name: str, saved: dict[str, Any]) -> tuple[torch.Tensor | None, bool]:
    """Like `_result_of`. A tensor of ones stands for an argument that autograd has not saved."""
    tensors = [each for each in saved.values() if isinstance(each, torch.Tensor)]
    packet = getattr(torch.ops.aten, name, None) if tensors and name else None
    for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        is_safe = name in _LOSSES or torch.Tag.pointwise in overload.tags
        is_random = torch.Tag.nondeterministic_seeded in overload.tags
        if not is_safe or is_random or overload._schema.is_mutable:
            continue
        arguments, is_exact = {}, True
        for argument in overload._schema.arguments:
            if saved.get(argument.name) is not None:
                arguments[argument.name] = saved[argument.name]
            elif isinstance(argument.type, torch.TensorType):
                arguments[argument.name], is_exact = torch.ones_like(tensors[0]), False
            elif isinstance(argument.type, torch.OptionalType):
                arguments[argument.name] = None
        with contextlib.suppress(RuntimeError, TypeError):  # they are another overload's
            result = overload(**arguments)
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                return result, is_exact
    return None, False
