"""Writes an incident's tensors as safetensors, with the few lines that load them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ..errors import Error
from ..events.rows import Array
from ..store.run import Run
from .verdict import Incident

NOTHING_SAVED = (
    "no tensor was saved for this incident. Only some rules ask for any, and none is kept where"
    " capture.keep_batches is false"
)
FOR_A_MODULE = '''\
"""Runs the guilty module on what it was given. Call `reproduce` with a new one of its kind."""

from pathlib import Path

import torch
from safetensors.torch import load_file

MODULE, KIND = {module!r}, {module_type!r}
PLACE = {place!r}
AUTOCAST = {autocast!r}


def reproduce(module):
    folder = Path(__file__).parent
    inputs = load_file(folder / "inputs.safetensors")
    module.load_state_dict(load_file(folder / "weights.safetensors"), strict=False)
    for each in inputs.values():
        each.requires_grad_(each.is_floating_point())
    positions = sorted((name for name in inputs if name.isdigit()), key=int)
    keywords = {{name: each for name, each in inputs.items() if name.isidentifier()}}
    with torch.autocast("cpu", AUTOCAST and getattr(torch, AUTOCAST), enabled=bool(AUTOCAST)):
        return module(*(inputs[name] for name in positions), **keywords)
'''
FOR_TENSORS = '''"""Loads the tensors that were saved for the incident."""

from pathlib import Path

from safetensors.numpy import load_file

tensors = load_file(Path(__file__).with_name("tensors.safetensors"))
print({name: value.shape for name, value in tensors.items()})
'''


def save(run: Run, incident: Incident, folder: str) -> list[str]:
    """Returns the files' names. It overwrites none."""
    lead = incident.lead
    saved = run.evidence(lead.incident, origin=True)
    if not saved:
        raise Error(NOTHING_SAVED)
    origin = lead.evidence.get("origin", {})
    own = saved.get(origin.get("rank"), {})
    files = {"tensors.safetensors": _as_file(_by_rank(saved))}
    script = FOR_TENSORS
    if inputs := _under("origin/inputs/", own):
        files["inputs.safetensors"] = _as_file(inputs)
        files["weights.safetensors"] = _as_file(_under("origin/weights/", own))
        script = _script_for(origin)
    files["reproduce.py"] = script.encode()

    for name in files:
        if Path(folder, name).exists():
            raise Error(f"{Path(folder, name)} is there already; give --save another folder")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
    return sorted(files)


def _by_rank(saved: Mapping[int, Mapping[str, Array]]) -> dict[str, Array]:
    return {
        f"rank{rank}/{name}": value
        for rank, tensors in saved.items()
        for name, value in tensors.items()
        if not name.startswith("origin/")
    }


def _under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {name[len(prefix) :]: each for name, each in tensors.items() if name.startswith(prefix)}


def _as_file(tensors: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save(
        {name: np.array(each, order="C") for name, each in tensors.items()}
    )


def _script_for(origin: Mapping[str, Any]) -> str:
    """The user's names go in as string literals."""
    return FOR_A_MODULE.format(
        module=origin.get("module", ""),
        module_type=origin.get("module_type", ""),
        place=f"{origin['operator']} at {origin['file']}:{origin['line']}",
        autocast=origin.get("autocast"),
    )
