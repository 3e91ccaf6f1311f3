"""What a process's environment variables say about its rank and its run.

Every Python process of a job reads this file as it starts, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import os

RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_and_world() -> tuple[int, int] | None:
    """The rank and the world size, if a launcher has set them."""
    return _from_tf_config() or _from_variables()


def spool_folder() -> str | None:
    """The spool folder of the `run` that watches this process, if that runs on this host.

    It lies beside the link file. `protocol/link.py` has these names too, but is slow to import.
    """
    disable = os.environ.get("SMDEBUG_STREAM_DISABLE", "").strip().lower()
    link_file = os.environ.get("SMDEBUG_STREAM_LINK", "")
    if disable not in ("", "0", "false", "no", "off") or not os.path.exists(link_file):
        return None
    return os.path.join(os.path.dirname(link_file), "spool")


def _from_tf_config() -> tuple[int, int] | None:
    """Number the tasks of `TF_CONFIG` as TensorFlow does: the chief, then the workers."""
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError):
        text = os.environ["TF_CONFIG"]
        import json

        config = json.loads(text)
        tasks = [
            (kind, index)
            for kind in ("chief", "worker")
            for index in range(len(config["cluster"].get(kind, ())))
        ]
        own = config["task"]["type"], int(config["task"]["index"])
        return tasks.index(own), len(tasks)
    return None


def _from_variables() -> tuple[int, int] | None:
    for rank_name, world_name in RANK_VARIABLES:
        rank, world = os.environ.get(rank_name, ""), os.environ.get(world_name, "")
        if rank.isdecimal() and world.isdecimal() and int(rank) < int(world):
            return int(rank), int(world)
    return None
