"""Attaches the monitor to a script that `smdebug-stream run` started, once it begins to train.

This runs as every Python process of the job starts, so it imports next to nothing. The signs that
a process trains are the rows "autoattach.*" of `rank/patching/table.py`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from .rank import environment, patching
from .rank.crash import exit_hooks, process_file
from .rank.lifecycle import roles, startup
from .rank.patching.after_import import quietly, when_imported
from .rank.patching.table import PATCHES

FRAMEWORKS = ("pytorch", "tensorflow", "xgboost", "mxnet")
"""Each has a subpackage whose module `adapter` has a function `attach()`."""

_attached: set[str] = set()
"""The frameworks, and the other things that are set up only once."""


@functools.cache
def attach() -> None:
    """Monitor this process. `run` calls it, and so may Ray, as a `worker_process_setup_hook`."""
    patching.report_missing(_warn)
    if folder := environment.spool_folder():
        process_file.start(folder)
        exit_hooks.install()
    for framework in FRAMEWORKS:
        wrap = functools.partial(_then_attach, framework)
        patching.apply(f"autoattach.{framework}", wrap, only_if=_is_ours_to_watch)
    patching.apply("checkpoint.save", _wrap_save)
    for row in PATCHES:
        if row.startswith("logged."):
            patching.apply(row, functools.partial(_wrap_logger, row))
    patching.call_before("ray.task_start", _on_ray_task)
    if roles.given_role():
        when_imported("torch", _follow_untrained_model)
    when_imported("torch", _start_module_registry)
    when_imported("optax", _expect_watch)
    quietly(startup.install)


def _wrap_save(original: patching.Function) -> patching.Function:
    """Wrap a function that saves as its library is imported, since scripts import it by name."""
    from .rank.checkpoints.wrappers import wrap_save

    return wrap_save(original)


def _wrap_logger(row: str, original: patching.Function) -> patching.Function:
    from .rank.logged import wrap_logger

    return wrap_logger(row, _log_without_a_recorder, original)


def _log_without_a_recorder(numbers: Any) -> None:
    if roles.may_have_roles():
        from .rank.observer import observer

        if own := observer():
            own.log(numbers)


def _on_ray_task(*_: object) -> None:
    if "actor" not in _attached and (actor := roles.actor_class()):
        _attached.add("actor")
        process_file.note({"actor": roles.given_role() or actor})
        when_imported("torch", _follow_untrained_model)


def _follow_untrained_model(torch: ModuleType) -> None:
    trains = f"{__package__}.pytorch.adapter" in sys.modules
    if not trains and "untrained" not in _attached:
        _attached.add("untrained")
        from .pytorch import untrained

        untrained.start()


def _start_module_registry(torch: ModuleType) -> None:
    """Track modules from torch's import on: models exist before the optimizer that attaches us."""
    from .pytorch.model import module_registry

    module_registry.start()


def _expect_watch(optax: ModuleType) -> None:
    """JAX has no hooks. So if the script never calls `watch`, advise that as the process exits."""
    import atexit

    from .rank import process

    advice = "Under JAX, wrap the optimizer: optimizer = smdebug_stream.jax.watch(optimizer)."
    atexit.register(quietly, functools.partial(process.advise_if_unwatched, advice))


def _is_ours_to_watch(module: ModuleType) -> bool:
    """Keras 3 has other backends, which the TensorFlow adapter can't follow."""
    is_keras = module.__name__ in ("keras", "tf_keras")
    return not is_keras or module.backend.backend() == "tensorflow"


def _then_attach(framework: str, original: patching.Function) -> patching.Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if framework not in _attached:
            _attached.add(framework)
            quietly(startup.expect_training)
            quietly(functools.partial(_attach, framework))
        return result

    return wrapper


def _attach(framework: str) -> None:
    importlib.import_module(f"{__package__}.{framework}.adapter").attach()


def _warn(sentence: str) -> None:
    """Log a warning. Until there is a recorder, it can't go into the run's summary."""
    from .job_log import log

    log.warning("smdebug_stream: %s", sentence)
