"""Parses the flags about hosts in a torchrun, Accelerate or horovodrun command line."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate")
_AS_TORCHRUN_HAS_IT = {
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}
_HOROVODS_HOST_LISTS = ("-H", "--hosts")
_HOROVODS_HOST_SOURCES = ("-hostfile", "--hostfile", "--host-discovery-script")


def words_of(command: list[str]) -> list[str]:
    """Split a command into words, also inside `sh -c "…"`. Expand variables, and split `--a=b`."""
    text = os.path.expandvars(" ".join(command))
    return [word for word in re.split(r"""[\s=;&|()'"\\]+""", text) if word]


def has_program(words: list[str], name: str) -> bool:
    return any(os.path.basename(word) == name for word in words)


def of_torchrun(words: list[str]) -> dict[str, str]:
    """The flags' values, by names such as "node_rank". Accelerate's get torchrun's names."""
    after = itertools.dropwhile(lambda word: os.path.basename(word) not in _LAUNCHERS, words)
    before_the_script = itertools.takewhile(lambda word: not word.endswith(".py"), after)
    flags: dict[str, str] = {}
    for flag, value in _pairs(list(before_the_script)):
        name = flag.lstrip("-").replace("-", "_")
        flags.setdefault(_AS_TORCHRUN_HAS_IT.get(name, name), value)
    return flags


def of_horovodrun(words: list[str]) -> list[str]:
    """The hosts that horovodrun starts ranks on. An empty name stands for a host file's."""
    if not has_program(words, "horovodrun"):
        return []
    for flag, value in _pairs(words):
        if flag in _HOROVODS_HOST_LISTS:
            return [host_and_number(entry)[0] for entry in value.split(",")]
        if flag in _HOROVODS_HOST_SOURCES:
            return [""]
    return []


def host_and_number(text: str) -> tuple[str, str]:
    """Splits `HOST[:NUMBER]` as launchers do: at the last colon that is not in brackets."""
    has_number = ":" in text and not text.endswith("]")
    host, _, number = text.rpartition(":") if has_number else (text, "", "")
    return host.strip("[]"), number


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in itertools.pairwise([*words, ""]):
        if word.startswith("-"):
            yield word, following
