"""The driver process that starts the bus's actors on Ray. Only it and those actors load Ray.

It reads its configuration from standard input, and ends when that closes or its own Ray dies.
The actor classes' names are the titles of their processes, as `ps` shows them.
"""

from __future__ import annotations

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

from ...rules.registry import is_built_in
from ..settings import BusSettings
from . import ray_head
from .driver_engine import DriverConfig, apply_environment, block_pandas, tune_for_throughput
from .merge_actor import MergeService
from .ray_launcher import ProxyTarget, RayActorLauncher, RayProxy
from .rule_actor import run_rule_worker
from .writer_actor import WriterLoop

log = logging.getLogger("smdebug_stream")

WATCH_SECONDS = 0.5


def _set_up(actor: object, environment: dict[str, str]) -> None:
    if ray.get_runtime_context().was_current_actor_reconstructed:
        log.warning("smdebug_stream: %s died, and was restarted", type(actor).__name__)
    apply_environment(environment)
    tune_for_throughput()


class MergeActor(MergeService, ProxyTarget):
    """The merge actor in a Ray worker process."""

    def __init__(self, settings: BusSettings, environment: dict[str, str]) -> None:
        _set_up(self, environment)
        super().__init__(settings, RayActorLauncher(settings, environment))


class _LoopingActor:
    """A Ray actor that runs a loop in a thread, and pulls its work from the merge actor."""

    def __init__(self, loop: Callable[[], None]) -> None:
        threading.Thread(target=loop, daemon=True).start()

    def ping(self) -> None:
        pass

    def park(self) -> None:
        """Block for ever. Between calls, Ray would wake the process a hundred times a second."""
        threading.Event().wait()


class WriterActor(_LoopingActor):
    """The writer in a Ray worker process."""

    def __init__(self, settings: BusSettings, environment: dict[str, str], merge: Any) -> None:
        _set_up(self, environment)
        block_pandas()
        super().__init__(WriterLoop(settings, RayProxy(merge), threading.Event()).run)


class OperatorActor(_LoopingActor):
    """A rule worker in a Ray worker process."""

    def __init__(
        self, settings: BusSettings, environment: dict[str, str], merge: Any, rule_worker: str
    ) -> None:
        _set_up(self, environment)
        stop = threading.Event()
        super().__init__(lambda: run_rule_worker(settings, rule_worker, RayProxy(merge), stop))


def main() -> None:
    config = DriverConfig.read()
    if config.ray_address:
        ray.init(address=config.ray_address, log_to_driver=False)
    else:
        workers = 2 + len(config.settings.rule_workers)
        ray_head.start(config.ray_folder, workers, config.is_minimal_ray)
    actors = _start_actors(config)  # they live as long as these handles do
    pings = [actor.ping.remote() for actor in actors[1:]]
    for actor in actors[1:]:
        actor.park.options(max_task_retries=-1).remote()
    _watch(pings)
    ray.shutdown()


def _start_actors(config: DriverConfig) -> list[Any]:
    """Start all actors, and return their handles, the merge actor's first."""

    def start(actor: type, name: str, place: Any, *arguments: Any) -> Any:
        remote: Any = ray.remote(actor)
        placed = remote.options(num_cpus=0, max_restarts=-1, name=name, scheduling_strategy=place)
        return placed.remote(*arguments)

    # The port, the folder and the secrets are this host's. A rule that needs none may run anywhere.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    settings = config.settings
    # The merge actor hands these on, to the shards and the archive.
    for_the_store = config.environment_for(needs_aws=settings.out.startswith("s3://"))
    merge = start(MergeActor, "merge", here, settings, for_the_store)
    actors = [merge, start(WriterActor, "writer", here, settings, for_the_store, merge)]
    without_token = dataclasses.replace(settings, token="")
    for rule_worker, rules in settings.rule_workers.items():
        reads_s3 = is_built_in(rule_worker) and any(
            "s3://" in str(rule.parameters) for rule in rules
        )
        arguments = without_token, config.environment_for(needs_aws=reads_s3), merge, rule_worker
        place = here if reads_s3 else None
        actors.append(start(OperatorActor, f"operators {rule_worker}", place, *arguments))
    return actors


def _watch(pings: list[Any]) -> None:
    """Block until our input closes or our Ray dies. Raises if an actor's constructor fails."""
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
