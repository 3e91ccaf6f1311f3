"""Attaches the monitor to a script that `smdebug-stream run` started, once it begins to train.

This runs as every Python process of the job starts, so it imports next to nothing. The signs that
a process trains are the rows "autoattach.*" of `rank/patching/table.py`.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any

from .rank import environment, patching
from .rank.crash import exit_hooks, process_file
from .rank.lifecycle import startup
from .rank.patching.after_import import quietly, when_imported

FRAMEWORKS = ("pytorch", "tensorflow", "xgboost", "mxnet")
"""Each has a subpackage whose module `adapter` has a function `attach()`."""

_attached: set[str] = set()


def install() -> None:
    patching.report_missing(_warn)
    if folder := environment.spool_folder():
        process_file.start(folder)
        exit_hooks.install()
    for framework in FRAMEWORKS:
        wrap = functools.partial(_then_attach, framework)
        patching.apply(f"autoattach.{framework}", wrap, only_if=_is_ours_to_watch)
    patching.apply("checkpoint.save", _wrap_save)
    when_imported("torch", _start_module_registry)
    when_imported("optax", _expect_watch)
    quietly(startup.install)


def _wrap_save(original: patching.Function) -> patching.Function:
    """Wrap a function that saves as its library is imported, since scripts import it by name."""
    from .rank.checkpoints.wrappers import wrap_save

    return wrap_save(original)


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
