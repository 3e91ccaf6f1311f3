"""Works out this `run` process's place in its job, from the scheduler's variables and the command.

A *task* is one `run` process. A job has one, one for each host, or one for each rank.
"""

from __future__ import annotations

import dataclasses
import json
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ...protocol import sagemaker
from ...protocol.link import DEFAULT_PORT
from ...protocol.network import is_loopback
from ...store.write.lease import Launch
from . import launcher_flags

Variables = Mapping[str, str]

PORTS = range(20_000, 29_000)
"""The range for a job's bus: above Ray's workers, below torchrun and Linux's ephemeral ports."""
_TORCHRUN_PORT = "29500"
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True, kw_only=True)
class TaskPlacement:
    """Which task of which launch this is, how many there are, and where task 0 runs."""

    launch: Launch = Launch()
    tasks: int = 1
    several_hosts: bool = False
    """True also for a single task whose command starts ranks on other hosts."""
    first_host: str = ""
    """The host of task 0, if the others are told it."""
    port: int = 0
    """The port on which the other tasks look for task 0's bus."""
    other_host: str = ""
    """A remote host that a single task's command starts ranks on, if its name is known."""
    one_log: bool = False
    """Whether the output of all tasks goes to one place."""

    @property
    def is_alone(self) -> bool:
        return self.tasks == 1 and not self.several_hosts


def find(command: list[str], variables: Variables) -> TaskPlacement:
    """Detect the launcher, innermost first: mpirun in a Slurm job has Slurm's variables too."""
    words = launcher_flags.words_of(command)
    found = (
        _started_by_torchrun(variables)
        or _started_by_mpirun(variables)
        or _started_by_srun(variables)
        or _from_sagemaker(variables)
        or _from_torchrun_flags(words, variables)
        or _from_tf_config(variables)
        or _from_rank_variables(variables)
        or _alone(words, variables)
    )
    found = dataclasses.replace(found, launch=_with_scheduler_job(found.launch, variables))
    if found.tasks == 1:
        return found
    if cluster := sagemaker.cluster(variables):
        return dataclasses.replace(found, first_host=cluster.first, port=DEFAULT_PORT)
    port = PORTS[zlib.crc32(found.launch.id.encode(errors="replace")) % len(PORTS)]
    return dataclasses.replace(found, port=port)


def _master_in(variables: Variables) -> str:
    return variables.get("MASTER_ADDR", "").strip("[]")


def _started_by_torchrun(variables: Variables) -> TaskPlacement | None:
    if "TORCHELASTIC_RUN_ID" not in variables:
        return None
    found = _from_rank_variables(variables)
    if found is None:
        return None
    run = f"torchrun {variables['TORCHELASTIC_RUN_ID']} {variables.get('MASTER_PORT')}"
    restarts = _number(variables.get("TORCHELASTIC_RESTART_COUNT")) or 0
    launch = replace(found.launch, id=f"{run} {restarts}", job=run, restarts=restarts)
    return dataclasses.replace(found, launch=launch, one_log=True)


def _started_by_mpirun(variables: Variables) -> TaskPlacement | None:
    for names in _MPI_VARIABLES:
        rank, size, local_size = (_number(variables.get(name)) for name in names)
        if rank is None or not size or size == 1 or not local_size:
            continue
        namespace = variables.get("PMIX_NAMESPACE", "")
        return TaskPlacement(
            launch=Launch(id=f"mpi {namespace or size}", task=rank),
            tasks=size,
            several_hosts=local_size < size,
            first_host=_master_in(variables),
            one_log=True,
        )
    return None


def _started_by_srun(variables: Variables) -> TaskPlacement | None:
    tasks = _number(variables.get("SLURM_STEP_NUM_TASKS")) or 1
    if tasks == 1:
        return None
    step = f"step {variables.get('SLURM_STEP_ID')}"
    return TaskPlacement(
        launch=Launch(id=step, is_unique=True, task=_number(variables.get("SLURM_PROCID"))),
        tasks=tasks,
        several_hosts=variables.get("SLURM_STEP_NUM_NODES") != "1",
        first_host=_first_slurm_host(variables.get("SLURM_STEP_NODELIST", "")),
        one_log=True,
    )


def _first_slurm_host(slurm_hosts: str) -> str:
    """The first host of a Slurm node list: gpu07 for gpu[07-09,12],big1."""
    lowest = re.sub(r"\[(\d+)[^\]]*\]", r"\1", slurm_hosts)
    return lowest.partition(",")[0]


def _from_sagemaker(variables: Variables) -> TaskPlacement | None:
    cluster = sagemaker.cluster(variables)
    if cluster is None:
        return None
    launch = Launch(id="sagemaker", task=cluster.hosts.index(cluster.here))
    return TaskPlacement(launch=launch, tasks=len(cluster.hosts), several_hosts=True)


def _from_torchrun_flags(words: list[str], variables: Variables) -> TaskPlacement | None:
    """Read torchrun's flags, and the PET_* variables by which a PyTorchJob gives them."""
    given = {
        name.removeprefix("PET_").lower(): value
        for name, value in variables.items()
        if name.startswith("PET_")
    }
    flags = given | launcher_flags.of_torchrun(words)
    counts = [_number(count) or 1 for count in flags.get("nnodes", "1").split(":")]  # "MIN:MAX"
    if max(counts) == 1 or "standalone" in flags:
        return None

    host, port = launcher_flags.host_and_number(flags.get("rdzv_endpoint", ""))
    host = host or flags.get("master_addr", "").strip("[]") or _master_in(variables)
    port = port or flags.get("master_port", _TORCHRUN_PORT)
    is_numbered = flags.get("rdzv_backend", "static") == "static"
    # Node 0 is often told "localhost", so the host's name can't be a part of the id.
    launch = Launch(
        id=f"nodes {flags['nnodes']} {port} {flags.get('rdzv_id', '')}".strip(),
        task=_number(flags.get("node_rank")) if is_numbered else None,
    )
    if "nnodes" in given:
        launch = _with_kubernetes_job(launch, host)
    return TaskPlacement(
        launch=launch, tasks=max(counts[0], 2), several_hosts=True, first_host=host
    )


def _from_tf_config(variables: Variables) -> TaskPlacement | None:
    try:
        config = json.loads(variables["TF_CONFIG"])
        tasks = [
            ((kind, index), launcher_flags.host_and_number(address)[0])
            for kind in ("chief", "worker")
            for index, address in enumerate(config["cluster"].get(kind, ()))
        ]
        own = [task for task, _ in tasks].index((config["task"]["type"], config["task"]["index"]))
    except (KeyError, ValueError, TypeError, AttributeError):  # TensorFlow will say what is wrong
        return None
    if len(tasks) == 1:
        return None
    hosts = [host for _, host in tasks]
    cluster = zlib.crc32(json.dumps(config["cluster"], sort_keys=True).encode())
    launch = Launch(id=f"tensorflow {cluster:08x}", task=own)
    if "KUBERNETES_SERVICE_HOST" in variables:
        launch = _with_kubernetes_job(launch, hosts[0])
    several_hosts = not all(map(is_loopback, hosts))
    return TaskPlacement(
        launch=launch, tasks=len(tasks), several_hosts=several_hosts, first_host=hosts[0]
    )


def _from_rank_variables(variables: Variables) -> TaskPlacement | None:
    """Read WORLD_SIZE and RANK or NODE_RANK, as set for `init_process_group` and Lightning."""
    world = _number(variables.get("WORLD_SIZE")) or 1
    task = _number(variables.get("RANK", variables.get("NODE_RANK")))
    if task is None or world == 1:
        return None
    host = _master_in(variables)
    launch = Launch(id=f"ranks {world} {variables.get('MASTER_PORT', '')}".strip(), task=task)
    if "KUBERNETES_SERVICE_HOST" in variables:
        launch = _with_kubernetes_job(launch, host)
        several_hosts = True
    elif local_world := _number(variables.get("LOCAL_WORLD_SIZE")):
        several_hosts = local_world < world
    else:
        several_hosts = not is_loopback(host)
    return TaskPlacement(launch=launch, tasks=world, several_hosts=several_hosts, first_host=host)


def _with_kubernetes_job(launch: Launch, first_host: str) -> Launch:
    """Name the job after its first pod, which may know itself as "localhost"."""
    pod = socket.gethostname() if is_loopback(first_host) else first_host.partition(".")[0]
    is_an_address = pod.isdecimal()
    name = first_host if is_an_address else pod
    return replace(launch, id=f"{name} {launch.id}", job=f"kubernetes {name}", is_retried=True)


def _alone(words: list[str], variables: Variables) -> TaskPlacement:
    here = socket.gethostname()
    for host in launcher_flags.of_horovodrun(words):
        if host not in ("localhost", "127.0.0.1", "::1", here):
            return TaskPlacement(several_hosts=True, other_host=host)
    has_several_nodes = (_number(variables.get("SLURM_JOB_NUM_NODES")) or 1) > 1
    return TaskPlacement(
        several_hosts=has_several_nodes and "SLURM_STEP_NUM_TASKS" not in variables
    )


def _with_scheduler_job(launch: Launch, variables: Variables) -> Launch:
    """Add the scheduler's name for the job, by which a restart of it is recognized."""
    if number := variables.get("SLURM_JOB_ID"):
        job = " ".join(filter(None, ["slurm", variables.get("SLURM_CLUSTER_NAME"), number]))
        restarts = _number(variables.get("SLURM_RESTART_COUNT")) or 0
        own_id = f"{job} restart {restarts} {launch.id}" if launch.id else ""
        # With one task, a second start may as well be someone trying things out under `salloc`.
        return replace(launch, id=own_id, job=job, restarts=restarts, is_retried=bool(launch.id))
    if name := variables.get("TRAINING_JOB_NAME"):
        own_id = f"{name} {launch.id}" if launch.id else ""
        return replace(launch, id=own_id, job=f"sagemaker {name}", is_retried=True)
    return launch


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None
