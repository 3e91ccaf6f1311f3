"""The registry of this process's recorders, shared by automatic attachment and explicit hooks.

A process whose run was started by `run` or `serve`, or spans hosts, has one recorder for all its
hooks. Any other process starts an *own run* for each folder that a hook names:

| A hook is made for a folder whose run | Then |
|---|---|
| is open | The hook shares its recorder. |
| has been superseded | The run resumes from the step that it had reached. |
| is neither, or has been deleted | A run begins there, unless the folder holds one already. |

An adapter records all that its framework does in the process, so two runs can't share a framework.
A new hook therefore *supersedes* another folder's open run that has a hook of the same framework,
and that run is finished. Runs of other frameworks stay open.
"""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..job_log import log
from ..protocol.link import TOKEN, Link, canonical_location, disabled
from . import horovod, logged
from .lifecycle import standalone_bus
from .lifecycle.identity import is_elastic_horovod, who_am_i
from .lifecycle.session import SessionState
from .recorder import Recorder
from .saved_values import LoggedMetrics
from .step.block import StepBlock
from .step.step_counter import StepCounter
from .transport.sender import Sender, event

HOSTS_APART = f"The job's other hosts keep runs of their own, for want of {TOKEN}."


@dataclass
class _OwnRun:
    """A run that this process started for a hook's folder."""

    recorder: Recorder
    frameworks: set[str] = field(default_factory=set)
    """The frameworks of its hooks."""


_shared: Recorder | None = None
_open: dict[str, _OwnRun] = {}
"""The open runs by folder, ordered by when each last got a hook."""
_superseded: dict[str, StepCounter] = {}
"""By folder, the step counters of superseded runs, from which they can resume."""
_lock = threading.RLock()


def recorder(
    out_dir: str | os.PathLike[str] | None = None, resume: bool = False, framework: str = ""
) -> Recorder | None:
    """Get or make the recorder. Returns None if monitoring is off, or no run is named."""
    global _shared
    with _lock:
        if disabled():
            return None
        if _shared is not None and _shared.state is not SessionState.CLOSED:
            return _shared
        _drop_closed()
        if (
            not _open
            and not standalone_bus.hosts_run_separately()
            and (link := Link.from_environment())
        ):
            _shared = _new_recorder(link)
            return _shared
        if out_dir is not None and standalone_bus.serves_other_hosts():
            _shared = _start(canonical_location(out_dir), resume)
            return _shared
        folder = _latest_folder(framework) if out_dir is None else canonical_location(out_dir)
        return _own_recorder(folder, resume, framework) if folder else None


def close(recorder: Recorder) -> None:
    """Close a recorder for good, so that its run doesn't resume even if it was superseded."""
    recorder.close()
    with _lock:
        for folder, counter in list(_superseded.items()):
            if counter is recorder.counter:
                del _superseded[folder]


def advise_if_unwatched(advice: str) -> None:
    """At exit, send advice that the summary shows only if no process was seen to train."""
    link = None if _shared or _open or disabled() else Link.from_environment()
    if link:
        sender = Sender(link, replace(who_am_i(), kind="side"))
        sender.close(event("note", {"text": advice, "about": "unwatched"}))


def _new_recorder(link: Link) -> Recorder:
    made = Recorder(link)
    logged.listen(LoggedMetrics(made).save_safely)
    if is_elastic_horovod():
        horovod.follow_resets(made)
    return made


def _own_recorder(folder: str, resume: bool, framework: str) -> Recorder:
    location = standalone_bus.location_for(folder)
    if standalone_bus.is_deleted(location):  # as a notebook does, to start afresh
        _superseded.pop(folder, None)
        if deleted := _open.pop(folder, None):
            deleted.recorder.close()
    run = _open.pop(folder, None) or _OwnRun(_start(folder, resume))
    for other, rival in list(_open.items()):
        if framework in rival.frameworks:
            _supersede(other, to=folder)
    run.frameworks.add(framework)
    _open[folder] = run
    return run.recorder


def _start(folder: str, resume: bool) -> Recorder:
    earlier = _superseded.get(folder)
    bus = standalone_bus.StandaloneBus(
        standalone_bus.location_for(folder), resume or earlier is not None
    )
    made = _new_recorder(bus.link)
    made.location = bus.location
    if earlier:
        del _superseded[folder]
        made.is_resumed = True
        made.counter.jump_to(earlier.step)
    if standalone_bus.hosts_run_separately():
        made.note(HOSTS_APART)
    made.before_publish.append(_share_progress)
    made.on_close.append(bus.leave)
    made.close_at_exit()
    return made


def _supersede(folder: str, to: str) -> None:
    ending = _open.pop(folder).recorder
    if ending.is_inherited:  # the parent process still records it
        return
    ending.is_superseded = True
    ending.close()
    _superseded[folder] = ending.counter
    if ending.who is None:
        log.warning(
            "smdebug_stream: the hook for %s takes over from the one for %s, which has seen no"
            " step. That one records again when it is given a model; both can't at once.",
            to,
            folder,
        )


def _drop_closed() -> None:
    for folder, run in list(_open.items()):
        if run.recorder.state is SessionState.CLOSED:
            del _open[folder]


def _latest_folder(framework: str) -> str | None:
    """The folder for a hook that names none: the latest of its framework, else the latest."""
    own = [folder for folder, run in _open.items() if framework in run.frameworks]
    return next(reversed(own or _open), None)


def _share_progress(_: StepBlock) -> None:
    """Count a step as progress for every open run, so that the idle ones report no hang."""
    for run in list(_open.values()):
        run.recorder.heartbeat.progress()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _superseded.clear()
    for inherited in (_shared, *(run.recorder for run in _open.values())):
        if inherited is not None:
            inherited.after_fork()


os.register_at_fork(after_in_child=_after_fork)
