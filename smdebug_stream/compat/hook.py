"""The part of smdebug's hook API that all frameworks share.

A hook chooses which tensors are saved, and when. The every-step statistics go on beside it. Each
framework's subclass joins its adapter to the saver, in `_attach`.
"""

from __future__ import annotations

import functools
import math
import os
import time
import weakref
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
from .config.plan import TORCH_DEFAULTS, FrameworkDefaults, SavePlan, as_names
from .config.reductions import ReductionConfig
from .exceptions import SMDebugTypeError, SMDebugValueError
from .modes import ModeKeys, as_mode
from .saving.progress import NO_STEPS
from .saving.saver import Saver, saver_of

_Hook = TypeVar("_Hook", bound="CollectingHook")


class HookRegistry:
    """Holds the process's current hook of one framework, for `get_hook` and `set_hook`."""

    def __init__(self, from_json_file: Callable[[str | None], BaseHook]) -> None:
        self._from_json_file = from_json_file
        self._hook: BaseHook | None = None
        self._was_set = False
        """True after `set_hook`, and False if the hook is only the one that was made last."""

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


def _in_plan(name: str) -> Any:
    """Make an attribute of the hook that reads and writes the same attribute of its plan."""
    return property(
        lambda hook: getattr(hook._plan, name), lambda hook, value: setattr(hook._plan, name, value)
    )


class CollectingHook(BaseHook):
    """The base of every framework's hook: it saves collections of tensors, as smdebug's does."""

    _registry: ClassVar[HookRegistry]
    _defaults: ClassVar[FrameworkDefaults] = TORCH_DEFAULTS
    _saver: Saver | None = None
    _is_in_use = False

    out_dir: str | None = None
    save_config = _in_plan("save_config")
    reduction_config = _in_plan("reduction_config")
    include_collections = _in_plan("include_collections")
    include_regex = _in_plan("include_regex")
    save_all = _in_plan("save_all")
    save_all_workers = _in_plan("save_all_workers")
    dry_run = _in_plan("dry_run")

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
        self._plan = SavePlan(self._defaults)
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
        self._join(has_settings=bool(chooses) or not self.has_default_configuration())
        if tensorboard_dir or export_tensorboard:
            self._export_tensorboard(tensorboard_dir)
        self._registry.made(self)

    @classmethod
    def create_from_json_file(
        cls: type[_Hook], json_file_path: str | os.PathLike[str] | None = None
    ) -> _Hook:
        """Make a hook from a file: by default SMDEBUG_CONFIG_FILE_PATH, or else SageMaker's."""
        path = os.fspath(json_file_path or hook_config.default_path())
        arguments, collections = hook_config.load(path, cls._defaults.interval)
        hook = cls(**arguments)
        for given in collections:
            own = hook.get_collection(given.name)
            own.include(given.include_regex)
            own.save_config = given.save_config
            own.reduction_config = given.reduction_config
            own.save_histogram = given.save_histogram
        return hook

    @property
    def tensorboard_dir(self) -> str | None:
        return self._plan.tensorboard_dir

    @tensorboard_dir.setter
    def tensorboard_dir(self, given: str | os.PathLike[str] | None) -> None:
        if given:
            self._export_tensorboard(given)

    @property
    def step(self) -> int:
        """smdebug's global step, which counts training steps and batches of evaluation alike."""
        return self.mode_steps[ModeKeys.GLOBAL]

    @property
    def mode(self) -> ModeKeys:
        return self._saver.progress.mode if self._saver else ModeKeys.GLOBAL

    @property
    def mode_steps(self) -> dict[ModeKeys, int]:
        return dict(self._saver.progress.mode_steps if self._saver else NO_STEPS)

    @property
    def worker(self) -> str:
        who = self._recorder.who if self._recorder else None
        return f"worker_{(who or who_am_i()).rank}"

    def set_mode(self, mode: ModeKeys | str | None) -> None:
        """Say that what follows is "train", "eval" or "predict". With None, it is detected.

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
        self._put(tensor_name, tensor_value, *as_names(collections_to_write))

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
        """A copy of a hook keeps its settings, and records nothing."""
        return super().__getstate__() | {
            "_saver": None,
            "_plan": self._plan,
            "out_dir": self.out_dir,
        }

    @functools.cached_property
    def _plan(self) -> SavePlan:
        """A default plan, for a subclass that assigns a setting before it calls the constructor."""
        return SavePlan(self._defaults)

    @functools.cached_property
    def _layers(self) -> dict[int, tuple[weakref.ref[Any], bool]]:
        """By id: each layer that the script has registered, and whether it is a model."""
        return {}

    def _export_tensorboard(self, directory: str | os.PathLike[str] | None) -> None:
        """Have TensorBoard's files written, by default into the run's own folder."""
        if self._recorder:
            run = self._recorder.location  # not known under `run`, whose bus chooses the same
            self._recorder.profiler.export_tensorboard(directory or (run and f"{run}/tensorboard"))
        usual = self.out_dir and os.path.join(self.out_dir, "tensorboard")
        self._plan.tensorboard_dir = os.fspath(directory) if directory else usual

    def _join(self, has_settings: bool = True) -> None:
        """Have the recorder's saver follow this hook's plan.

        A hook with no settings of its own shares the plan of an earlier one for the same folder.
        """
        recorder = self._recorder
        if recorder is None:  # monitoring is turned off
            return
        with recorder.error_guard("setting up the hook"):
            saver = self._saver = saver_of(recorder, self._plan)
            folders = saver.progress.folders
            if self._folder and folders and self._folder not in folders:
                log.warning(
                    "smdebug_stream: all hooks of this process record in one run, so the one for %s"
                    " goes on from step %d.",
                    self._folder,
                    self.step + 1,
                )
            elif not has_settings:
                self._plan = saver.plans.get(self._framework, self._plan)
            if self._folder:
                saver.progress.add_folder(self._folder)
            saver.follow(self._framework, self._plan)
            self._attach(recorder, saver)

    def _activate(self) -> None:
        """Make this the hook in use, as the script gives it a model or gives it to a model.

        The script may have made other hooks since this one.
        """
        if self._resume_superseded_run():
            self._join()
            for known, is_model in self._layers.values():
                self._tell_recorder(known(), is_model)
            if self.tensorboard_dir:
                self._export_tensorboard(self.tensorboard_dir)
        elif self._saver:
            self._saver.follow(self._framework, self._plan)
            if not self._is_in_use:  # the last hook's optimizer may live on, and never step again
                self._saver.recorder.counter.expect_another()
        self._is_in_use = True

    def _register(self, layer: Any, is_model: bool) -> None:
        """Record a model or a loss, in this run and in any that this hook resumes."""
        self._activate()
        self._layers[id(layer)] = weakref.ref(layer), is_model
        self._tell_recorder(layer, is_model)

    def _tell_recorder(self, layer: Any, is_model: bool) -> None:
        recorder = self._recorder
        if layer is not None and recorder and recorder.active:
            with recorder.error_guard("registering a model"):
                self._watch(recorder, layer, is_model)

    def _flush(self) -> None:
        if self._saver:
            self._saver.flush()

    # For each framework's hook to fill in

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        """Attach the framework's adapter, and have the saver listen to its tensors."""
        raise NotImplementedError

    def _watch(self, recorder: Recorder, layer: Any, is_model: bool) -> None:
        """Pass a registered model or loss on to the recorder's adapter."""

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
