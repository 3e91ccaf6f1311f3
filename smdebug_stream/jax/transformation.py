"""`watch`, the Optax wrapper that adds the adapter's callback to a step as JAX traces it."""

from __future__ import annotations

import functools
from typing import Any

import jax
import optax

from ..events.signals import MAX_LISTED
from ..rank import process
from . import device_rows
from .adapter import JaxAdapter, Leaf, TracedUpdate

NO_WEIGHTS = "Under JAX, `update` was given no `params`, so no weights are recorded."
NO_LOSS = "Under JAX, `update` was given no `value`, so no loss is recorded."


def watch(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The same optimizer, whose every `update` is a step of the run that started this process.

    It records `params`, the gradients, and the loss that is passed as `value=`. Its state and its
    results are the optimizer's own. Outside a run it adds nothing to the computation.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"watch takes an Optax optimizer, not {type(optimizer).__name__}")
    inner = optax.with_extra_args_support(optimizer)
    recorder = process.recorder()
    if recorder is None:
        return inner
    adapter = recorder.adapter(JaxAdapter)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        result = inner.update(updates, state, params, **extra_args)
        if recorder.active:
            with recorder.error_guard("following JAX"):
                loss = extra_args.get("value")
                _add_callback(adapter, inner, params, updates, loss, _numbers_in(state, result[1]))
        return result

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _numbers_in(before: Any, after: Any) -> dict[str, Any]:
    """Find the step count and the learning rates in an optimizer's state, as fields of `Signals`.

    A rate is in the state only under `optax.inject_hyperparams`.
    """
    wanted = {"optimizer_steps": (before, "count"), "learning_rates": (after, "learning_rate")}
    numbers = {}
    for signal, (state, key) in wanted.items():
        found = optax.tree_utils.tree_get_all_with_path(state, key)
        scalars = [each for _, each in found if isinstance(each, jax.Array) and not each.ndim]
        if scalars:
            numbers[signal] = jax.numpy.stack(scalars[:MAX_LISTED])
    return numbers


def _add_callback(
    adapter: JaxAdapter,
    optimizer: Any,
    params: Any,
    gradients: Any,
    loss: Any,
    numbers: dict[str, Any],
) -> None:
    arrays = {**_named("weights", params), **_named("gradients", gradients)}
    if params is None:
        adapter.note(NO_WEIGHTS)
    if loss is None:
        adapter.note(NO_LOSS)
    else:
        arrays["losses/loss"] = jax.numpy.asarray(loss)
    mesh = _mesh_of(list(arrays.values()))
    leaves = tuple(
        Leaf(name, array.shape, array.dtype.name, _is_replicated(array, mesh))
        for name, array in arrays.items()
    )
    is_reduced = device_rows.are_needed()
    update = TracedUpdate(
        optimizer, leaves, _local_devices(mesh), _spans_processes(mesh), is_reduced
    )
    adapter.register(update)
    sent = [device_rows.of(each) if is_reduced else each for each in arrays.values()]
    # Each device calls back with its own part, and nothing waits for that.
    jax.debug.callback(functools.partial(adapter.take, update), numbers, *sent, partitioned=True)


def _named(collection: str, tree: Any) -> dict[str, Any]:
    """Name a pytree's float arrays. Other leaves, as an Equinox module may have, are skipped."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.inexact):
            parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
            if parts[:1] == ["params"] and len(parts) > 1:  # Flax's collection
                del parts[0]
            found[f"{collection}/{'.'.join(parts) or '0'}"] = leaf
    return found


def _mesh_of(arrays: list[Any]) -> Any:
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(each).sharding.mesh for each in arrays),
    ]
    return max(meshes, key=lambda mesh: mesh.size)


def _spans_processes(mesh: Any) -> bool:
    return bool(mesh.size > jax.local_device_count())


def _local_devices(mesh: Any) -> int:
    return int(mesh.size // jax.process_count() if _spans_processes(mesh) else max(mesh.size, 1))


def _is_replicated(array: Any, mesh: Any) -> bool | None:
    """Whether the devices' arrays of this shape are copies. None if JAX doesn't keep track."""
    if not mesh.manual_axes:
        return True
    if not _varies(jax.lax.axis_index(mesh.manual_axes[0])):  # check_vma=False, or pmap
        return None
    return not _varies(array)


def _varies(array: Any) -> bool:
    kind = jax.typeof(array)
    return bool(kind.mat.varying if hasattr(kind, "mat") else kind.vma)
