"""Copies the tensors that a hook's collections ask for, and sends them to the bus, step by step.

One step of smdebug's is one of the recorder's blocks: a training step, or a batch of evaluation or
prediction. The saver holds one step at a time, in `current`, which has these states:

| State | From when | What happens |
|---|---|---|
| early | the saver is made | Values that the script saves wait for the first step. |
| open | a block opens | If any collection is due, the taps open, and their tensors are copied. |
| published | that block ends | The copies are sent. What the script saves still joins this step. |
| finished | the next block opens | The rest is sent, and last the step's entry in the index. |

Closing the recorder finishes the last step. So does `flush`, if it is published, and what the
script saves after that follows in a further entry. `index.py` describes the entries.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from ...job_log import log
from ...protocol import sagemaker
from ...protocol.messages import Outgoing
from ...rank.adapter import TensorTap
from ...rank.full_tensors import by_size, chunks
from ...rank.lifecycle import standalone_bus
from ...rank.recorder import Recorder
from ...rank.step.block import BlockKey, StepBlock, TensorCopy, wrap_array
from ...rank.transport.sender import event
from ..config.collection import Collection
from ..config.plan import SavePlan, SaveSpec
from ..config.profiler_config import ProfilerFile
from ..config.reductions import reduce
from ..exceptions import InvalidCollectionConfiguration
from ..modes import ModeKeys
from . import index
from .progress import for_saver

Copies = dict[str, tuple[TensorCopy, SaveSpec]]
"""By smdebug's name: a tensor's copy, and what to save of it."""
MAX_TENSORS = 50_000
"""The most that are saved in one step."""
_ACTIVITY = "saving smdebug's collections"


@dataclass
class PendingStep:
    """One of smdebug's steps while it is being saved, and the messages that it becomes."""

    writer: str
    """Names the `SaverProgress` that counts its parts."""
    block: StepBlock | None = None
    """None before the first step."""
    step: int = -1
    mode: ModeKeys = ModeKeys.GLOBAL
    mode_step: int = -1
    due: list[Collection] = field(default_factory=list)
    """The collections that are saved at this step."""
    scheduled: bool = False
    """Whether a trial lists the step. One with only values that the script saved is not listed."""
    parts: int = 1
    """The main part, and one for each large tensor."""
    unsent: Copies = field(default_factory=dict)
    has_tensors: bool = False
    """Whether any have been sent, so that the main part must follow."""
    _small: dict[str, Any] = field(default_factory=dict)
    """The main part's tensors. The sender's thread fills it in before it gets to that part."""

    def take_unsent(self) -> Copies:
        copies = self.unsent
        self.unsent = {}
        self.has_tensors |= bool(copies)
        return copies

    def take_main_part(self) -> dict[str, Any]:
        """The index entry for all that was sent so far. Later values get an entry of their own."""
        part = self._part(self._small) | {"parts": self.parts}
        self._small = {}
        self.parts = 1
        self.has_tensors = False
        return part

    # These run on a sender's thread, so that training waits for neither reductions nor the network.

    def small_tensors(self, copies: Copies) -> Callable[[], Iterator[Outgoing]]:
        """Make the job that sends these tensors, and lists them in the current main part."""
        return functools.partial(self._save, copies, self._small)

    def large_part(self, copies: Copies) -> Iterator[Outgoing]:
        tensors: dict[str, Any] = {}
        yield from self._save(copies, tensors)
        assert self.block
        yield event(index.SAVED, self._part(tensors), self.block.step)

    def _save(self, copies: Copies, entries: dict[str, Any]) -> Iterator[Outgoing]:
        """Yield the frames of the tensors that are too big for the index, and fill `entries`."""
        for name, (copy, spec) in copies.items():
            value = copy.export()
            entry: dict[str, Any] = {}
            if spec.whole or spec.shape:
                entry["shape"] = value.shape
            if spec.operations and not index.is_text(value):
                entry["reductions"] = {each: reduce(value, each) for each in spec.operations}
            if spec.whole and index.is_small(value):
                entry["value"] = index.pack(value)
            elif spec.whole:
                entry["stored"] = index.PREFIX + name
                exported = wrap_array(value)._replace(dtype=copy.dtype)
                yield from chunks({entry["stored"]: exported}, self._where())
            entries[name] = entry

    def _where(self) -> BlockKey:
        assert self.block
        return self.block.mode, self.block.step, self.block.batch

    def _part(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {
            "writer": self.writer,
            "step": self.step,
            "mode": self.mode.name,
            "mode_step": self.mode_step,
            "key": list(self._where()),
            "scheduled": self.scheduled,
            "tensors": tensors,
        }


class SaverListener:
    """The base of each framework's listener, which gives an adapter's tensors smdebug's names."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._counts = Counter[str]()

    def begin(self, block: StepBlock) -> None:
        """Called as a step begins at which some collection is saved."""
        self._counts.clear()

    def wants(self, role: str, source: Any) -> bool:
        return True

    def take(self, role: str, source: Any, value: Any) -> None:
        """Offer the value to the saver, under its name."""
        raise NotImplementedError

    def _next_number(self, stem: str) -> int:
        """Number the uses of a name in this step, from 0: a layer may be called several times."""
        self._counts[stem] += 1
        return self._counts[stem] - 1


_Listener = TypeVar("_Listener", bound=SaverListener)
_savers: dict[Recorder, Saver] = {}


def saver_of(recorder: Recorder, plan: SavePlan) -> Saver:
    """Get the recorder's saver. The first call makes it, with this plan."""
    if recorder not in _savers:
        _savers[recorder] = Saver(recorder, plan)
        recorder.on_begin.append(ProfilerFile(recorder).poll)
        recorder.on_close.append(lambda: _savers.__delitem__(recorder))
    return _savers[recorder]


class Saver:
    """Saves the collections of all hooks that share one recorder."""

    def __init__(self, recorder: Recorder, plan: SavePlan) -> None:
        self.recorder = recorder
        self.progress = for_saver(recorder.link, recorder.location, recorder.is_resumed)
        self.plans: dict[str, SavePlan] = {}
        """For each framework, the plan of the hook that was made or used last."""
        self.plan = plan
        """The plan for the current step."""
        self.current = PendingStep(self.progress.writer)
        self._listeners: dict[TensorTap, SaverListener] = {}
        self._header: dict[str, Any] = {}
        """The index header that was sent last."""
        self._has_saved = False
        self._matched: set[str] = set()
        """The collections of which some tensor has been offered."""
        self.progress.flush = self._flush_for_a_reader
        recorder.on_begin.append(self._begin)
        recorder.before_publish.append(self._publish)
        recorder.before_close.append(self._close)

    @property
    def saves_here(self) -> bool:
        if self.plan.dry_run:
            return False
        return self.plan.save_all_workers or self.recorder.start().rank == 0

    def follow(self, framework: str, plan: SavePlan) -> None:
        """Save what this plan says, at that framework's steps."""
        replaced = self.plans.pop(framework, None)
        self.plans[framework] = plan
        if replaced is self.plan:
            self.plan = plan

    def flush(self) -> None:
        """Let trials see the last step now, if its block has ended."""
        recorder = self.recorder
        if recorder.active and recorder.train is None and recorder.inference is None:
            with recorder.timed(_ACTIVITY):
                self._finish()

    def _flush_for_a_reader(self) -> None:
        if threading.get_ident() == self.recorder.heartbeat.thread:
            self.flush()

    def listen(self, at: TensorTap, listener: _Listener) -> _Listener:
        """Get an adapter's tensors at due steps. The first listener stays, and is returned."""
        at.listener = self._listeners.setdefault(at, listener)
        self._set_taps()
        return cast(_Listener, at.listener)

    def offer(self, name: str, copy: Callable[[], TensorCopy]) -> None:
        """Save a tensor, if a collection that is due wants it."""
        current = self.current
        spec = self.plan.save_spec(name, current.due)
        if spec is None or len(current.unsent) >= MAX_TENSORS:
            return
        current.unsent[name] = copy(), spec
        current.scheduled = True
        for collection in current.due:
            if collection.name not in self._matched and name in collection:
                self._matched.add(collection.name)

    def put(self, name: str, copy: Callable[[], TensorCopy], scheduled: bool = False) -> None:
        """Save a value whole, whether or not anything is due."""
        is_early = self.current.block is None  # the rank may not be known yet, so it isn't asked
        if not self.plan.dry_run and (is_early or self.saves_here):
            self.current.unsent[name] = copy(), SaveSpec()
            self.current.scheduled |= scheduled or bool(self.current.due)

    # The recorder calls these

    def _begin(self, block: StepBlock) -> None:
        with self.recorder.error_guard(_ACTIVITY):
            # The same block comes again if a batch turns out to be training.
            if block is not self.current.block:
                self._open(block)
            if self.current.due:
                for listener in self._listeners.values():
                    listener.begin(block)

    def _publish(self, block: StepBlock) -> None:
        if block is self.current.block and self.current.due:
            with self.recorder.error_guard(_ACTIVITY):
                self._send_tensors()

    def _close(self) -> None:
        self.progress.flush = None
        self.progress.steps_counted = self.recorder.step
        with self.recorder.error_guard(_ACTIVITY):
            self._finish()
            self.current.due = []
            self._set_taps()
            if self._header:
                self._send_header()
            if self._has_saved:
                self._warn_of_unmatched_collections()

    # From one state to the next

    def _open(self, block: StepBlock) -> None:
        early = self.current.unsent if self.current.block is None else {}
        self._finish()
        self.plan = self._plan_for(block)
        self._count(block)
        progress = self.progress
        step = progress.mode_steps[ModeKeys.GLOBAL]
        mode_step = progress.mode_steps[progress.mode]
        self.current = current = PendingStep(progress.writer, block, step, progress.mode, mode_step)
        if self.saves_here:
            due = self.plan.due(current.mode, current.mode_step)
            current.due = due if due and self.recorder.tensors.has_room() else []
            current.unsent = early
            current.scheduled = bool(early and due)
            if not self._header:
                self._warn_of_empty_collections()
                self._send_header()
        self._set_taps()

    def _plan_for(self, block: StepBlock) -> SavePlan:
        if block.mode == "train":
            return self.plans.get(self.recorder.framework, self.plan)
        latest_first = reversed(self.plans.values())
        return next((plan for plan in latest_first if plan.defaults.has_batches), self.plan)

    def _count(self, block: StepBlock) -> None:
        """Advance the global step, by the recorder's serial numbers, and the mode's own step.

        Steps that the saver has not seen count as training: those before it was made, and those
        that `set_step` passed over.
        """
        last = self.current.block
        progress = self.progress
        unseen = block.serial - last.serial - 1 if last else block.step - progress.steps_counted
        if self.plan.defaults.sets_mode:
            progress.mode = ModeKeys[block.mode.upper()]
        progress.mode_steps[ModeKeys.GLOBAL] += unseen + 1
        if progress.mode != ModeKeys.GLOBAL:
            progress.mode_steps[ModeKeys.TRAIN] += unseen
            progress.mode_steps[progress.mode] += 1

    def _finish(self) -> None:
        current = self.current
        sender = self.recorder.sender
        if current.block is None or sender is None or not (current.unsent or current.has_tensors):
            return
        self._send_tensors()
        if current.scheduled:
            self._send_header()
            self._has_saved = True
        self.progress.events_sent += current.parts
        sender.put(event(index.SAVED, current.take_main_part(), current.block.step))

    def _set_taps(self) -> None:
        for each in self._listeners:
            each.set_open(bool(self.current.due))

    # Sending

    def _send_tensors(self) -> None:
        assert self.recorder.sender
        current = self.current
        copies = current.take_unsent()
        small, large = by_size({name: copy for name, (copy, _) in copies.items()})
        if small:
            together = {name: copies[name] for name in small}
            self.recorder.sender.put_later(current.small_tensors(together))
        for name, copy in large.items():
            current.parts += 1
            alone = functools.partial(current.large_part, {name: copies[name]})
            self.recorder.tensors.put_large(alone, copy.nbytes)

    def _send_header(self) -> None:
        """Send the index header if it has changed, as collections may while the job runs."""
        header = {
            "writer": self.progress.writer,
            "collections": _described(self.plans.values()),
            "workers": self._workers(),
        }
        if header != self._header:
            self._header = header
            self.progress.events_sent += 1
            self.recorder.emit(index.SAVED, header)

    def _workers(self) -> int:
        """How many workers save into this run."""
        if not self.plan.save_all_workers:
            return 1
        cluster = sagemaker.cluster() if standalone_bus.hosts_run_separately() else None
        runs = len(cluster.hosts) if cluster else 1
        return max(self.recorder.start().world // runs, 1)

    # Warnings

    def _warn_of_empty_collections(self) -> None:
        for collection in self.plan.custom():
            if not (collection.include_regex or collection.tensor_names or collection.modules):
                self._warn(str(InvalidCollectionConfiguration(collection.name)))

    def _warn_of_unmatched_collections(self) -> None:
        for collection in self.plan.custom():
            if collection.include_regex and collection.name not in self._matched:
                self._warn(
                    f"No tensor was saved for the collection {collection.name!r},"
                    f" which asks for {collection.include_regex}."
                )

    def _warn(self, text: str) -> None:
        if self.recorder.start().rank == 0:
            log.warning("smdebug_stream: %s", text)


def _described(plans: Iterable[SavePlan]) -> dict[str, Any]:
    """Describe all plans' collections. Two collections of one name get the members of both."""
    described: dict[str, Any] = {}
    for plan in plans:
        for name, settings in plan.to_json().items():
            first = described.setdefault(name, settings)
            for members in ("include_regex", "tensor_names"):
                first[members] = list(dict.fromkeys(first[members] + settings[members]))
    return described
