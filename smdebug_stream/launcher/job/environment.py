"""The variables that a job is started with: the user's own, and those that attach the monitor."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ...protocol import link
from ..discovery import launcher_flags, token_file

_BOOT = Path(__file__).resolve().parents[2] / "rank" / "boot"


@contextlib.contextmanager
def environment(
    command: list[str], bus: link.Link, link_file: Path, remote_address: str | None
) -> Iterator[dict[str, str]]:
    """Ranks on this host read the link's file. Those on others go by the address and the token."""
    variables = the_users()
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), os.getenv("PYTHONPATH")]))
    variables[link.LINK] = str(link_file)
    if bus.address != link.NOWHERE:
        variables |= {link.BUS: remote_address or bus.address, link.TOKEN: bus.token}

    words = launcher_flags.words_of(command)
    if launcher_flags.has_program(words, "horovodrun"):
        variables.pop(link.TOKEN, None)  # it copies the environment into command lines
    if not launcher_flags.of_horovodrun(words):
        yield variables
        return
    path = token_file.in_the_working_folder()
    token_file.write(path, bus.token)
    try:
        yield variables | {link.TOKEN_FILE: str(path)}
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def the_users() -> dict[str, str]:
    """In the C locale, Python gives itself an LC_CTYPE, which would change the job's tools."""
    variables = dict(os.environ)
    with contextlib.suppress(OSError):
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        variables.pop("LC_CTYPE", None)
        for entry in at_start:
            name, _, value = os.fsdecode(entry).partition("=")
            if name == "LC_CTYPE":
                variables[name] = value
    return variables
