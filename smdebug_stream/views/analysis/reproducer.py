"""Says where an incident's batch came from, and writes its tensors with a script to load them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ...errors import Error
from ...events.records import Alert
from ...events.rows import Array
from ...events.tensors import DATASET_INDICES
from ...store.run import Run
from .verdict import Incident

MAX_INDICES = 32
NOTHING_SAVED = "no tensor was saved for this incident"
HOW_TO_KEEP = (
    "For a reproducer, set keep_batches = true under [capture] in the file for --config, run the"
    " job again, and use explain --save. That stores training data in the run."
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


def about_the_batch(run: Run, lead: Alert) -> Iterator[str]:
    """Lines with the batch's indices in the dataset, and how to get its values if not stored."""
    if not lead.saves.get("batch"):
        return
    saved = run.evidence(lead.incident, origin=True)
    origin = lead.evidence.get("origin", {})
    for rank, tensors in run.evidence(lead).items():
        if DATASET_INDICES not in tensors:
            continue
        indices = tensors[DATASET_INDICES].tolist()
        more = f" and {len(indices) - MAX_INDICES:,} more" if len(indices) > MAX_INDICES else ""
        yield f"dataset indices of rank {rank}: {', '.join(map(str, indices[:MAX_INDICES]))}{more}"
        if rank == origin.get("rank") and len(indices) == _samples(run, lead, rank):
            rows = [each for each in origin["samples"] if each < len(indices)]
            is_the_whole_batch = len(rows) == len(indices) > 1  # then no item is to blame
            for row in () if is_the_whole_batch else rows[:MAX_INDICES]:
                yield f"sample {row} of rank {rank} is dataset[{indices[row]}]"
    if not _has_values(saved):
        yield f"Its values were not stored. {HOW_TO_KEEP}"


def _samples(run: Run, lead: Alert, rank: int) -> int:
    """The number of samples that the rank's model was given in the alert's step."""
    rows = run.table("steps", ["attempt", "mode", "rank", "samples"], steps=lead.step).to_pylist()
    place = lead.attempt, lead.mode, rank
    return sum(
        row["samples"] for row in rows if (row["attempt"], row["mode"], row["rank"]) == place
    )


def _has_values(saved: Mapping[int, Mapping[str, Array]]) -> bool:
    return any(name != DATASET_INDICES for tensors in saved.values() for name in tensors)


def save(run: Run, incident: Incident, folder: str) -> list[str]:
    """Write the tensors and a script into `folder`, overwriting nothing. Returns their names."""
    lead = incident.lead
    saved = run.evidence(lead.incident, origin=True)
    if not _has_values(saved):
        why = HOW_TO_KEEP if lead.saves.get("batch") else "Only some rules ask for any."
        raise Error(f"{NOTHING_SAVED}. {why}")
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
    """The reproducing script. The user's names go in as string literals, never as code."""
    return FOR_A_MODULE.format(
        module=origin.get("module", ""),
        module_type=origin.get("module_type", ""),
        place=f"{origin['operator']} at {origin['file']}:{origin['line']}",
        autocast=origin.get("autocast"),
    )
