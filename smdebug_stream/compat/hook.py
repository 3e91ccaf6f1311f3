"""The part of smdebug's hook API that all frameworks share.

A hook chooses which tensors are saved, and when. The every-step statistics go on beside it. Each
framework's subclass joins its adapter to the saver, in `_attach`.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..job_log import log
from ..rank.arrays import copy_of
from ..rank.hook import BaseHook
from ..rank.lifecycle.identity import who_am_i
from ..rank.recorder import Recorder
from ..rank.step.block import TensorCopy
from .config import hook_config
from .config.collection import Collection
from .config.plan import Plan
from .config.profiler_config import ProfilerFile
from .config.reductions import ReductionConfig
from .exceptions import SMDebugTypeError, SMDebugValueError
from .hook_settings import HookSettings, one_or_several
from .modes import ModeKeys, as_mode
from .saving import progress
from .saving.saver import Saver

_Hook = TypeVar("_Hook", bound="CollectingHook")
_savers: dict[Recorder, Saver] = {}


class HookRegistry:
    """Holds the process's current hook of one framework, for `get_hook` and `set_hook`."""

    def __init__(self, from_json_file: Callable[[str | None], BaseHook]) -> None:
        self._from_json_file = from_json_file
        self._hook: BaseHook | None = None
        self._was_set = False
        """False if it is the hook only for having been made last."""

    def get(self, json_config_path: str | None = None, create_if_not_exists: bool = False) -> Any:
        """The hook that was made or set last, or else one that is made from smdebug's JSON file.

        It is None if there is neither, or if USE_SMDEBUG is false.
        """
        if hook_config.turned_off():
            return None
        is_closed = self._hook is not None and self._hook._is_closed and not self._was_set
        if create_if_not_exists and (self._hook is None or is_closed):
            if not (json_config_path or os.path.exists(hook_config.default_path())):
                return None
            self.set(self._from_json_file(json_config_path))
        return self._hook

    def set(self, custom_hook: Any) -> None:
        if not isinstance(custom_hook, BaseHook):
            raise SMDebugTypeError(f"set_hook needs a hook, not {custom_hook!r:.60}")
        self._hook = custom_hook
        self._was_set = True

    def made(self, hook: BaseHook) -> None:
        self._hook = hook
        self._was_set = False

    def delete(self) -> None:
        self._hook = None


class CollectingHook(HookSettings):
    """The base of every framework's hook: it saves collections of tensors, as smdebug's does."""

    _registry: ClassVar[HookRegistry]
    _saver: Saver | None = None
    _is_in_use = False

    def __init__(
        self,
        out_dir: str | os.PathLike[str] | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: Any = None,
        include_regex: str | Iterable[str] | None = None,
        include_collections: Iterable[str] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
        *,
        resume: bool = False,
    ) -> None:
        """Start or join the run in `out_dir`. Under `smdebug-stream run`, that run is used.

        Raises `Error` if `out_dir` holds another run and `resume` is not set. The other arguments
        are smdebug's.
        """
        workers = str(include_workers).lower()
        if workers not in ("one", "all"):
            raise SMDebugValueError(
                f'include_workers must be "one" or "all", not {include_workers!r}'
            )
        self._plan = self._default_plan()
        self.out_dir = None if out_dir is None else os.fspath(out_dir)
        self.save_config = save_config
        self.reduction_config = reduction_config
        self.include_collections = include_collections
        self.include_regex = include_regex
        self.save_all = save_all
        self.save_all_workers = workers == "all"
        self.dry_run = dry_run

        super().__init__(out_dir, resume=resume)
        chooses = save_config or reduction_config or dry_run or workers == "all"
        self._join(has_choices=bool(chooses) or not self.has_default_configuration())
        if tensorboard_dir or export_tensorboard:
            self._export_tensorboard(tensorboard_dir)
        self._registry.made(self)

    @classmethod
    def create_from_json_file(
        cls: type[_Hook], json_file_path: str | os.PathLike[str] | None = None
    ) -> _Hook:
        """By default the file in SMDEBUG_CONFIG_FILE_PATH, or else SageMaker's."""
        path = os.fspath(json_file_path or hook_config.default_path())
        arguments, collections = hook_config.load(path, cls.dialect.interval)
        hook = cls(**arguments)
        for given in collections:
            own = hook.get_collection(given.name)
            own.include(given.include_regex)
            own.save_config = given.save_config
            own.reduction_config = given.reduction_config
            own.save_histogram = given.save_histogram
        return hook

    @property
    def step(self) -> int:
        """smdebug's global step, which counts training steps and batches of evaluation alike."""
        return self.mode_steps[ModeKeys.GLOBAL]

    @property
    def mode(self) -> ModeKeys:
        return self._saver.progress.mode if self._saver else ModeKeys.GLOBAL

    @property
    def mode_steps(self) -> dict[ModeKeys, int]:
        return dict(self._saver.progress.mode_steps if self._saver else progress.no_steps())

    @property
    def worker(self) -> str:
        who = self._recorder.who if self._recorder else None
        return f"worker_{(who or who_am_i()).rank}"

    def set_mode(self, mode: ModeKeys | str | None) -> None:
        """Say that what follows is "train", "eval" or "predict". With None, the hook tells.

        One of smdebug's `modes` only labels the steps that are saved. The statistics then still
        tell training from evaluation by themselves.
        """
        if mode is None or isinstance(mode, str):
            super().set_mode(mode)
        else:
            super().set_mode("predict" if as_mode(mode) == ModeKeys.PREDICT else None)
        if self._saver:
            self._saver.progress.mode = as_mode(mode or "global")

    def get_collection(self, name: str, create: bool = True) -> Collection:
        if not create and name not in self._plan.collections:
            known = ", ".join(self._plan.collections)
            raise SMDebugValueError(f"no collection is called {name!r}; there are {known}")
        return self._plan.get(name)

    def get_collections(self) -> dict[str, Collection]:
        return self._plan.collections

    def add_collection(self, collection: Collection) -> None:
        if not isinstance(collection, Collection):
            raise SMDebugTypeError(f"add_collection needs a Collection, not {collection!r:.60}")
        self._plan.collections[collection.name] = collection

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Record a number as `scalars/<name>`, with the step that is under way or just over."""
        if self._size(value) != 1:
            raise SMDebugTypeError(
                f"save_scalar needs one number for {name!r}; save_tensor takes more"
            )
        super().save_scalar(name, value)
        collections = ["sm_metrics"] if sm_metric else []
        self._put(f"scalar/{name}", value, *collections)

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = "default",
    ) -> None:
        """Save a tensor in full with this step, whatever the interval."""
        self._put(tensor_name, tensor_value, *one_or_several(collections_to_write))

    def record_trace_events(
        self,
        timestamp: float,
        training_phase: str = "",
        op_name: str = "",
        phase: str = "X",
        duration: float = 1,
        **kwargs: Any,
    ) -> None:
        """Record a span. The times are in seconds."""
        recorder = self._recorder
        if not (recorder and recorder.active):
            return
        if training_phase:
            kwargs["training_phase"] = training_phase
        with recorder.error_guard("recording a span"):
            began = timestamp or time.time()
            recorder.profiler.add_span(op_name or training_phase, began, duration, kwargs)

    def should_save_tensor_or_collection(self, tensor_name: str, collection_name: str) -> bool:
        due = self._saver.current.due if self._saver else []
        return any(each.name == collection_name or tensor_name in each for each in due)

    def has_default_configuration(self) -> bool:
        return self._plan.is_default

    has_default_hook_configuration = has_default_configuration

    def export_collections(self) -> None:
        """Collections are stored as they change, so there is nothing to do."""

    def log_outstanding_timeline_metrics(self) -> None:
        """Spans are sent as they end, so there is nothing to do."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the choices, and records nothing."""
        return super().__getstate__() | {
            "_saver": None,
            "_plan": self._plan,
            "out_dir": self.out_dir,
        }

    def _join(self, has_choices: bool = True) -> None:
        """Have the recorder's saver follow this hook's plan.

        A hook with no choices of its own shares the plan of an earlier one for the same folder.
        """
        recorder = self._recorder
        if recorder is None:  # monitoring is turned off
            return
        with recorder.error_guard("setting up the hook"):
            saver = self._saver = _savers.get(recorder) or _new_saver(recorder, self._plan)
            folders = saver.progress.folders
            if self._folder and folders and self._folder not in folders:
                log.warning(
                    "smdebug_stream: all hooks of this process record in one run, so the one for %s"
                    " goes on from step %d.",
                    self._folder,
                    self.step + 1,
                )
            elif not has_choices:
                self._plan = saver.plans.get(self._framework, self._plan)
            if self._folder:
                progress.name(saver.progress, self._folder)
            saver.follow(self._framework, self._plan)
            self._attach(recorder, saver)

    def _activate(self) -> None:
        """Make this the hook in use, as the script gives it a model or gives it to a model.

        The script may have made other hooks since this one.
        """
        if self._resume_superseded_run():
            self._join()
            self._register_again()
            if self.tensorboard_dir:
                self._export_tensorboard(self.tensorboard_dir)
        elif self._saver:
            self._saver.follow(self._framework, self._plan)
            if not self._is_in_use:  # the last hook's optimizer may live on, and never step again
                self._saver.recorder.counter.expect_another()
        self._is_in_use = True

    # For each framework's hook to fill in

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        """Attach the framework's adapter, and have the saver listen at its tap."""
        raise NotImplementedError

    def _register_again(self) -> None:
        """Tell a new recorder of the models that the last one knew."""

    def _copy(self, value: Any) -> TensorCopy:
        return copy_of(np.asarray(value))

    def _size(self, value: Any) -> int:
        """The number of elements, found without moving a tensor from its device."""
        return math.prod(value.shape) if hasattr(value, "shape") else int(np.size(value))

    def _put(self, name: str, value: Any, *collections: str) -> None:
        """Save a value with this step, as a member of these collections."""
        self._warn_if_lost(name)
        saver = self._saver
        if not (saver and saver.recorder.active):
            return
        with saver.recorder.timed(f"saving {name}"):
            for collection in filter(None, collections):
                self._plan.get(collection).add_tensor_name(name)
            saver.put(name, lambda: self._copy(value))


def _new_saver(recorder: Recorder, plan: Plan) -> Saver:
    saver = _savers[recorder] = Saver(recorder, progress.of(recorder), plan)
    recorder.on_begin.append(ProfilerFile(recorder).poll)
    recorder.on_close.append(lambda: _savers.__delitem__(recorder))
    return saver
