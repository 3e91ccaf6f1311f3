"""Turns smdebug's profilerconfig.json into profiling windows. It looks like this:

{"ProfilingParameters": {"PythonProfilingConfig": "{'StartStep': 5, 'NumSteps': 2}"}}

The file may be changed while the job runs.
"""

from __future__ import annotations

import ast
import json
import os
import time
from typing import Any

from ...errors import Error
from ...job_log import log
from ...protocol.profiling import Window
from ...rank.recorder import Recorder
from . import json_files as files

POLL_SECONDS = 1.0
_KINDS = {
    "DetailedProfilingConfig": "framework",
    "PythonProfilingConfig": "cprofile",
    "SMDataParallelProfilingConfig": "smddp",
    "DataloaderProfilingConfig": "",  # waits for the data loader are recorded at every step
}
"""The kind of window that each of the file's sections asks for."""
_TIMERS = {"total_time": "wall", "default": "wall", "cpu_time": "cpu", "off_cpu_time": "off_cpu"}
_TOP_KEYS = {
    "DisableProfiler": files.flag,
    "ProfilingParameters": None,
    **dict.fromkeys(("ProfilingIntervalInMilliseconds", "S3OutputPath", "LocalPath")),
}
_UNUSED = ("RotateMaxFileSizeInBytes", "RotateFileCloseIntervalInSeconds", "FileOpenFailThreshold")
_PARAMETER_KEYS = {
    "ProfilerEnabled": files.flag,
    "LocalPath": files.text,
    **dict.fromkeys((*_KINDS, *_UNUSED)),
}
# A window is given in steps or in time. These are its keys, each with the field of `Window`.
_STEP_FIELDS = {"StartStep": "start", "NumSteps": "steps"}
_TIME_FIELDS = {"StartTimeInSecSinceEpoch": "start_time", "DurationInSeconds": "seconds"}
_WINDOW_KEYS = {
    **dict.fromkeys(_STEP_FIELDS, files.whole),
    **dict.fromkeys(_TIME_FIELDS, files.number),
    "ProfilerName": files.one_of("cprofile", "pyinstrument"),
    "cProfileTimer": files.one_of(*_TIMERS),
    "MetricsRegex": None,
}


def load(path: str) -> list[Window]:
    with files.reading(path) as content:
        top = files.section(content, _TOP_KEYS, "the top level", path)
        parameters = top.get("ProfilingParameters")
        given = files.section(parameters, _PARAMETER_KEYS, "ProfilingParameters", path)
        if top.get("DisableProfiler") or not given.get("ProfilerEnabled", True):
            return []
        windows = []
        for name in _KINDS:
            if name in given:
                section = files.section(_literal(given[name], name), _WINDOW_KEYS, name, path)
                windows.append(_window(name, section, given.get("LocalPath", "")))
        return [window for window in windows if window]


def _literal(value: Any, where: str) -> Any:
    """Parse a string that holds a dict, in JSON's syntax or Python's."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    raise Error(f'{where} must hold a plain dict such as {{"StartStep": 5}}, not {value!r:.60}')


def _window(name: str, given: dict[str, Any], folder: str) -> Window | None:
    in_steps = any(key in given for key in _STEP_FIELDS)
    in_time = any(key in given for key in _TIME_FIELDS)
    if in_steps and in_time:
        raise Error(
            f"{name} gives both steps and times; give StartStep and NumSteps, or the two times"
        )
    if not _KINDS[name] or not (in_steps or in_time):
        return None
    field_names = _STEP_FIELDS | _TIME_FIELDS
    fields = {field: given[key] for key, field in field_names.items() if key in given}
    fields["kind"] = _KINDS[name]
    if name == "PythonProfilingConfig":
        fields["kind"] = given.get("ProfilerName", "cprofile")
    if fields["kind"] == "cprofile":
        fields["timer"] = _TIMERS[given.get("cProfileTimer", "default")]
    return Window(folder=folder, **fields)


class ProfilerFile:
    """Polls profilerconfig.json as steps begin, and starts its windows whenever it has changed.

    A bad file is reported, and training goes on.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._path = files.located("SMPROFILER_CONFIG_PATH", "profilerconfig.json")
        self._version: tuple[int, int] | None = None
        """The time and size of the file that was read last."""
        self._next_poll = 0.0

    def poll(self, *_: object) -> None:
        now = time.monotonic()
        if now < self._next_poll:
            return
        self._next_poll = now + POLL_SECONDS
        try:
            found = os.stat(self._path)
        except OSError:
            return
        version = found.st_mtime_ns, found.st_size
        if version == self._version:
            return
        self._version = version
        try:
            for window in load(self._path):
                self._recorder.profiler.request(window)
        except (Error, Warning) as error:  # a warning is raised under `python -W error`
            log.warning("smdebug_stream: %s", error)
            self._recorder.note(f"Nothing is profiled for {error}")
