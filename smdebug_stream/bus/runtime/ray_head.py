"""Starts the Ray that `run` embeds, without the services that the bus doesn't use.

Stock `ray.init` starts five Python processes besides the workers: the dashboard's server, the
autoscaler, the log tailer and two agents. They cost memory, and delay the first step's results.
Ray has no option to leave them out, so private functions of its own are replaced, in the driver
process alone. Should that not fit some release of Ray, the supervisor's next try is a stock start.
"""

from __future__ import annotations

from typing import Any

import ray
from ray._private import node, services

from .driver_engine import block_import

OBJECT_STORE_BYTES = 1 << 30

_IDLE_AGENT = "sh -c cat"
"""The raylet must have both agents, and ends if one does. This one ends when the raylet does."""
_RAYLET_FLAGS = {
    "--dashboard_agent_command": _IDLE_AGENT,
    "--runtime_env_agent_command": _IDLE_AGENT,
    # Not free ports, on which another user could listen for Ray's token.
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--runtime_env_agent_port": "1",
}


def start(folder: str, workers: int, minimal: bool) -> None:
    """Start a Ray that keeps its files in `folder`, and has `workers` processes ready."""
    if minimal:
        _leave_out_services()
    ray.init(
        address="local",
        num_cpus=workers,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        _temp_dir=folder,
        # /dev/shm is small in containers, and the job's data loaders need it.
        _plasma_directory=folder,
        # A job that fills the host's memory is no reason to kill us.
        _system_config={"memory_monitor_refresh_ms": 0},
        log_to_driver=False,
    )


def _leave_out_services() -> None:
    for method in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(node.Node, method, lambda *_, **__: None)
    block_import("aiohttp")  # Ray would load it, only to see whether its dashboard could run
    start_process = services.start_ray_process

    def start_without_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        if command[0] == services.RAYLET_EXECUTABLE:
            # Of two values for one flag, the last counts.
            command = [*command, *(f"{flag}={value}" for flag, value in _RAYLET_FLAGS.items())]
            if "--runtime_env_agent_port=0" in command:  # it would wait to hear each agent's port
                command.append("--dashboard_agent_listen_port=-1")
        return start_process(command, *arguments, **options)

    services.start_ray_process = start_without_agents
