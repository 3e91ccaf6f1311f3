"""Formats call stacks, and finds the user's own line among the libraries' in one.

A call is written "file:line in function", and a stack lists the outermost call first.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from ... import PACKAGE_FOLDER
from ...masking import masked

FRAMEWORKS = frozenset(
    "accelerate datasets deepspeed flax horovod hydra jax keras lightning lightning_fabric mxnet"
    " numpy peft pytorch_lightning ray smdebug_stream tensorflow tf_keras torch torchvision"
    " transformers triton trl xgboost"
    " _pytest absl click coverage debugpy fire ipykernel IPython pluggy pytest typer".split()
)
"""Packages that are never the user's own, however they were installed, even if they run first."""

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_NOT_WRITTEN_BY_HAND = re.compile(
    r"^<|/bin/[^/.]+$|/torchinductor_|/__autograph_generated_|\.pyx$|\.pxi$"
)
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3[.\dt]*/(?!site-packages|dist-packages)")
_PRINTED_CALL = re.compile(r'File "(.+)", line (\d+),? in (\S+)')


def format_stack(calls: Iterable[tuple[FrameType, int]]) -> list[str]:
    """One line for each call that is not in this package, with secrets masked."""
    return _format((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in calls)


def parse_stack(text: str) -> list[str]:
    """Like `format_stack`, for the calls in a printed traceback."""
    return _format(_PRINTED_CALL.findall(text))


def _format(calls: Iterable[tuple[str, int, str]]) -> list[str]:
    outside = (call for call in calls if not call[0].startswith(PACKAGE_FOLDER))
    return masked([f"{file}:{line} in {function}" for file, line, function in outside])


def users_line(stack: list[str]) -> str:
    """The innermost call that is in the user's own code, or "" if none is."""
    files = [call.rpartition(" in ")[0].rpartition(":")[0] for call in stack]
    own = _users_files(files)
    return next(
        (call for call, file in zip(stack[::-1], files[::-1], strict=True) if file in own), ""
    )


def is_users_frame(frame: FrameType) -> bool:
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    return files[0] in _users_files(files[::-1])


def _users_files(files: list[str]) -> set[str]:
    """Those of a stack's files that are the user's own.

    An installed package is the user's if the program began in it, as under `python -m`, or if it
    was installed from a folder or a repository, and not from an index.
    """
    frameworks = tuple(
        f"{folder}/"
        for name in FRAMEWORKS
        for folder in vars(sys.modules.get(name) or sys).get("__path__", ())
    )
    packages = {}
    for file in files:
        if not (_NOT_WRITTEN_BY_HAND.search(file) or _STANDARD_LIBRARY.search(file)):
            installed = _INSTALLED.match(file)
            if not (file.startswith(frameworks) or (installed and installed[2] in FRAMEWORKS)):
                packages[file] = installed and installed.groups()
    first = next(iter(packages.values()), None)
    return {
        file
        for file, package in packages.items()
        if package in (None, first) or (package and package[1] in _built_from_source(package[0]))
    }


@functools.cache
def _built_from_source(site: str) -> set[str]:
    """The packages in this folder that pip or uv installed from a source tree: see PEP 610."""
    packages: set[str] = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError):
            is_condas = "conda" in origin.with_name("INSTALLER").read_text()
            if not is_condas and "archive_info" not in origin.read_text():
                packages.update(re.findall(r"^\w+", origin.with_name("RECORD").read_text(), re.M))
    return packages
