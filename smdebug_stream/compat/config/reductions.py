"""Reductions: the numbers, such as a mean, that are saved of a tensor in place of its values."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...events.rows import Array
from ..exceptions import SMDebugTypeError, SMDebugValueError

REDUCTIONS = ("min", "max", "mean", "std", "variance", "sum", "prod")
NORMS = ("l1", "l2")
ABSOLUTE = "abs_"
"""Starts the name of an operation on the absolute values."""
SLICE = 1 << 18
"""The elements that are widened to float64 at a time, which bounds the memory used."""


def checked(names: Iterable[str] | None, known: tuple[str, ...], what: str) -> list[str]:
    """One name or several, as a list of names that are all known."""
    listed = [names] if isinstance(names, str) else list(names or ())
    for name in listed:
        if name not in known:
            raise SMDebugValueError(
                f"{name!r} is not one of the {what}, which are {', '.join(known)}"
            )
    return listed


class ReductionConfig:
    """Which reductions of a tensor to save, and whether to save its shape or its values too."""

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = checked(reductions, REDUCTIONS, "reductions")
        self.abs_reductions = checked(abs_reductions, REDUCTIONS, "reductions")
        self.norms = checked(norms, NORMS, "norms")
        self.abs_norms = checked(abs_norms, NORMS, "norms")
        self.save_raw_tensor = save_raw_tensor
        self.save_shape = save_shape

    @property
    def operations(self) -> list[str]:
        """The names of all the reductions and norms, such as "mean", "abs_max" and "l2"."""
        absolute = [ABSOLUTE + name for name in (*self.abs_reductions, *self.abs_norms)]
        return [*self.reductions, *self.norms, *absolute]

    def to_json_dict(self) -> dict[str, Any]:
        spelt = ",".join(
            f"{name}_norm" if name.endswith(NORMS) else name for name in self.operations
        )
        return {
            "save_raw_tensor": self.save_raw_tensor,
            "reductions": spelt,
            "save_shape": self.save_shape,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> ReductionConfig:
        """`reductions` is a text such as "mean, abs_max, l2_norm"."""
        names: dict[str, Any] = defaultdict(list)  # by the constructor's argument
        for word in params.get("reductions", "").lower().split(","):
            operation = word.strip()
            if not operation:
                continue
            name = operation.removeprefix(ABSOLUTE).removesuffix("_norm")
            argument = "norms" if name[1:].isdigit() else "reductions"
            if operation.startswith(ABSOLUTE):
                argument = ABSOLUTE + argument
            names[argument].append(name)
        return cls(
            **names,
            save_raw_tensor=params.get("save_raw_tensor", False),
            save_shape=params.get("save_shape", False),
        )

    @classmethod
    def from_json(cls, json_str: str) -> ReductionConfig:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReductionConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        given = ", ".join(f"{key}={value}" for key, value in vars(self).items() if value)
        return f"ReductionConfig({given})"


def check_reduction_config(value: object) -> None:
    if not isinstance(value, ReductionConfig | None):
        raise SMDebugTypeError(f"reduction_config must be a ReductionConfig, not {value!r:.60}")


def reduce(value: Array, operation: str) -> float:
    """One operation on the flattened tensor, in float64. Saving and reading both use it.

    `std` and `variance` are the population's. A complex number counts as its magnitude.
    """
    name = operation.removeprefix(ABSOLUTE)
    absolute = operation.startswith(ABSOLUTE) or name == "l1"
    flat = value.reshape(-1)

    def slices() -> Iterator[Array]:
        for start in range(0, flat.size, SLICE):
            part = flat[start : start + SLICE]
            if part.dtype.kind == "c":
                part = np.abs(part)
            part = part.astype(np.float64)
            yield np.abs(part) if absolute else part

    def combined(combine: Any) -> float:
        return float(combine([combine(part) for part in slices()]))

    with np.errstate(all="ignore"):
        if name in ("sum", "l1"):
            return combined(np.sum)
        if name == "prod":
            return combined(np.prod)
        if name == "l2":
            return math.sqrt(sum(np.square(part).sum() for part in slices()))
        if not flat.size:
            return math.nan
        if name == "min":
            return combined(np.min)
        if name == "max":
            return combined(np.max)
        mean = sum(part.sum() for part in slices()) / flat.size
        if name == "mean":
            return float(mean)
        variance = float(sum(np.square(part - mean).sum() for part in slices()) / flat.size)
        return variance if name == "variance" else math.sqrt(variance)
