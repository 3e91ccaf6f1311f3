"""Finds which experts a router chose, in the autograd graph of its layer's output.

It serves layers whose experts are stacked weights, or all run on every token. A choice is a `topk`,
a `gather`, or the `max` of probabilities, over the router's scores. Each keeps its indices for the
backward pass, so reading them runs no operator and changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from ..tensors.dtypes import PLAIN

MAX_NODES = 4096
_INDICES = {"TopkBackward0": "indices", "MaxBackward0": "indices", "GatherBackward0": "index"}
_PROBABILITIES = ("SoftmaxBackward0", "SigmoidBackward0")
"""The `max` of bare scores may only steady a softmax."""
_PRODUCTS = ("AddmmBackward0", "MmBackward0", "BmmBackward0")
_CASTS = ("TBackward0", "PermuteBackward0", "ToCopyBackward0")


def choices_in(
    output: Tensor, inputs: Iterable[Tensor], router: Sequence[Tensor], experts: int
) -> list[Tensor]:
    """The experts' numbers of each choice between `inputs` and `output`.

    `router` has its weights. Numbers that a checkpoint holds are left out, since reading them would
    run the layer again.
    """
    earlier = {each.grad_fn for each in inputs}
    found = []
    for node in _walk(output.grad_fn, earlier.__contains__):
        name = _INDICES.get(_kind(node))
        if name and node not in earlier and _is_a_choice(node, router, experts):
            if not getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", True):
                found.append(getattr(node, f"_saved_{name}"))
    return [numbers for numbers in found if type(numbers) in PLAIN]


def _is_a_choice(node: Any, router: Sequence[Tensor], experts: int) -> bool:
    scores, number = node.next_functions[0]
    if _kind(node) == "MaxBackward0" and _kind(scores) not in _PROBABILITIES:
        return False
    shape = scores._input_metadata[number].shape
    is_last_axis = node._saved_dim in (len(shape) - 1, -1, 2**64 - 1)  # torch drops the sign
    if not (is_last_axis and shape and shape[-1] == experts):
        return False
    products = filter(_is_a_product, _walk(scores, _is_a_product))
    return any(
        getattr(leaf, "variable", None) is weight
        for product in products
        for operand, _ in product.next_functions
        for leaf in _walk(operand, lambda each: _kind(each) not in _CASTS)
        for weight in router
    )


def _walk(start: Any, is_an_end: Callable[[Any], bool]) -> Iterator[Any]:
    """The nodes that `start` was computed from, nearest first, up to and with each end."""
    nodes, seen = [] if start is None else [start], {start, None}
    for node in islice(nodes, MAX_NODES):
        yield node
        for source, _ in () if is_an_end(node) else node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)


def _is_a_product(node: Any) -> bool:
    return _kind(node) in _PRODUCTS


def _kind(node: Any) -> str:
    return type(node).__name__
