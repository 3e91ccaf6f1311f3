"""The process that puts the bus's actors on Ray. Only it and they import Ray.

It reads its order from standard input, and ends when that closes or when its own Ray dies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..rule_workers import BUILT_IN
from ..settings import BusSettings
from . import merge_actor
from .driver_engine import DriverOrder, do_without_pandas, take_over, tune_for_throughput
from .merge_actor import CallMerge, MergeAway
from .ray_launcher import RayActorLauncher
from .rule_actor import run_rule_worker
from .writer_actor import WriterLoop

log = logging.getLogger("smdebug_stream")

OBJECT_STORE_BYTES = 1 << 30
WATCH_SECONDS = 0.5


def _caller(merge: Any) -> CallMerge:
    def call(method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(merge, method).remote(*arguments))
        except ray.exceptions.RayActorError as error:
            raise MergeAway from error

    return call


def _set_up(actor: object, environment: dict[str, str]) -> None:
    if ray.get_runtime_context().was_current_actor_reconstructed:
        log.warning("smdebug_stream: %s died, and was restarted", type(actor).__name__)
    take_over(environment)
    tune_for_throughput()


class RayMergeActor(merge_actor.MergeActor):
    def __init__(self, settings: BusSettings, environment: dict[str, str]) -> None:
        _set_up(self, environment)
        super().__init__(settings, RayActorLauncher(settings, environment))


class _LoopingActor:
    """It calls the merge actor from a thread of its own, and nobody needs to call it."""

    def __init__(self, loop: Callable[..., None], *arguments: Any) -> None:
        threading.Thread(target=loop, args=arguments, daemon=True).start()

    def ping(self) -> None:
        pass

    def rest(self) -> None:
        """It never returns. Between calls, Ray would wake the process a hundred times a second."""
        threading.Event().wait()


class WriterActor(_LoopingActor):
    def __init__(self, settings: BusSettings, environment: dict[str, str], merge: Any) -> None:
        _set_up(self, environment)
        do_without_pandas()
        super().__init__(WriterLoop(settings, _caller(merge), threading.Event()).run)


class OperatorActor(_LoopingActor):
    def __init__(
        self, settings: BusSettings, environment: dict[str, str], merge: Any, rule_worker: str
    ) -> None:
        _set_up(self, environment)
        super().__init__(run_rule_worker, settings, rule_worker, _caller(merge), threading.Event())


def main() -> None:
    order = DriverOrder.read()
    if order.ray_address:
        ray.init(address=order.ray_address, log_to_driver=False)
    else:
        _start_our_own_ray(order)
    actors = _start_actors(order)  # they live as long as these handles do
    pings = [actor.ping.remote() for actor in actors[1:]]
    for actor in actors[1:]:
        actor.rest.options(max_task_retries=-1).remote()
    _watch(pings)
    ray.shutdown()


def _start_our_own_ray(order: DriverOrder) -> None:
    ray.init(
        address="local",
        num_cpus=2 + len(order.settings.rule_workers),  # Ray starts this many workers ahead of need
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=order.ray_folder,
        # /dev/shm is small in containers, and the job's data loaders need it.
        _plasma_directory=order.ray_folder,
        # A job that fills the host's memory is no reason to kill us.
        _system_config={"memory_monitor_refresh_ms": 0},
        log_to_driver=False,
    )
    # The log tailer and the autoscaler poll, and have no work here.
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("monitor.py") for word in child.cmdline()):
                child.kill()
                child.wait(5)


def _start_actors(order: DriverOrder) -> list[Any]:
    """The merge actor first."""

    def start(actor: type, name: str, place: Any, *arguments: Any) -> Any:
        remote: Any = ray.remote(actor)
        placed = remote.options(num_cpus=0, max_restarts=-1, name=name, scheduling_strategy=place)
        return placed.remote(*arguments)

    # The port, the folder and the secrets are this host's. A rule that needs none may run anywhere.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    settings = order.settings
    # The merge actor hands these on, to the shards and the archive.
    for_the_store = order.environment_for(needs_aws=settings.out.startswith("s3://"))
    merge = start(RayMergeActor, "merge", here, settings, for_the_store)
    actors = [merge, start(WriterActor, "writer", here, settings, for_the_store, merge)]
    without_token = dataclasses.replace(settings, token="")
    for rule_worker, rules in settings.rule_workers.items():
        reads_s3 = rule_worker == BUILT_IN and any(
            "s3://" in str(rule.parameters) for rule in rules
        )
        arguments = without_token, order.environment_for(needs_aws=reads_s3), merge, rule_worker
        place = here if reads_s3 else None
        actors.append(start(OperatorActor, f"operators {rule_worker}", place, *arguments))
    return actors


def _watch(pings: list[Any]) -> None:
    """Until our input closes or our Ray dies. Raises if an actor can't be made at all."""
    children = psutil.Process().children()
    vital = [child for child in children if child.name() in ("gcs_server", "raylet")]
    while not select.select([sys.stdin], [], [], WATCH_SECONDS)[0]:
        if not all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in vital):
            return
        if not pings:
            continue
        answered, pings = ray.wait(pings, timeout=0)
        try:
            ray.get(answered)
        except ray.exceptions.ActorUnavailableError:  # it is being restarted
            continue
        except ray.exceptions.RayActorError as error:
            if getattr(error, "actor_init_failed", False):
                raise
