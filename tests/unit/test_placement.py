"""What `run` makes of schedulers' variables and launchers' flags."""

import json
import shlex

import pytest
from support import ROOT

from smdebug_stream.launcher.discovery import placement
from smdebug_stream.store.write.lease import LeaseRecord


def find(command="python train.py", **variables):
    return placement.find(shlex.split(command), {k: str(v) for k, v in variables.items()})


def srun(task, job=7, step=0, nodes=2, **more):
    return {
        "SLURM_JOB_ID": job,
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_STEP_ID": step,
        "SLURM_STEP_NUM_TASKS": 4,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_NODELIST": "gpu[07-09,12]-ib,big1",
        "SLURM_PROCID": task,
    } | more


def mpirun(rank):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 4,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
    }


def tf_config(task):
    cluster = {"chief": ["a:1"], "worker": ["b:1"]}
    return json.dumps({"cluster": cluster, "task": {"type": ["chief", "worker"][task], "index": 0}})


SAGEMAKER = {"SM_HOSTS": '["algo-1", "algo-2"]', "TRAINING_JOB_NAME": "j"}
FLAGS = "--nnodes 2 --node-rank {} --master-addr a"
LAUNCHES = {
    "srun": (lambda n: find(**srun(n)), 4, "gpu07-ib"),
    "srun of torchrun": (lambda n: find("torchrun --nnodes 4 t.py", **srun(n)), 4, "gpu07-ib"),
    "mpirun under Slurm": (lambda n: find(**srun(0), **mpirun(n)), 4, ""),
    "torchrun": (lambda n: find(f"/env/bin/torchrun {FLAGS.format(n)} t.py --nnodes 9"), 2, "a"),
    "in a shell": (lambda n: find(f"sh -c 'cd x && torchrun {FLAGS.format(n)} t.py'"), 2, "a"),
    "as a module": (
        lambda n: find(
            f"python -m torch.distributed.run --nnodes=2 --node_rank={n} --rdzv_endpoint=a:5 t.py"
        ),
        2,
        "a",
    ),
    "accelerate": (
        lambda n: find(
            f"accelerate launch --num_machines 2 --machine_rank {n} --main_process_ip a t.py"
        ),
        2,
        "a",
    ),
    "PyTorchJob": (
        lambda n: find(PET_NNODES=2, PET_NODE_RANK=n, MASTER_ADDR="a", RANK=n, WORLD_SIZE=16),
        2,
        "a",
    ),
    "SageMaker": (lambda n: find(**SAGEMAKER, SM_CURRENT_HOST=f"algo-{n + 1}"), 2, "algo-1"),
    "its MPI": (lambda n: find(**SAGEMAKER, SM_CURRENT_HOST="algo-1", **mpirun(n)), 4, "algo-1"),
    "TF_CONFIG": (lambda n: find(TF_CONFIG=tf_config(n)), 2, "a"),
    "RANK": (lambda n: find(RANK=n, WORLD_SIZE=2, MASTER_ADDR="a"), 2, "a"),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_tasks_of_a_launch_know_each_other_and_the_first_host(name):
    place_of, tasks, first_host = LAUNCHES[name]
    first, second = place_of(0), place_of(1)
    for number, place in enumerate((first, second)):
        assert (place.launch.task, place.tasks, place.first_host) == (number, tasks, first_host)
        assert place.several_hosts
    assert first.port == second.port != 0
    record = LeaseRecord(number=0, launch=first.launch)
    assert record.is_by_another_task_of(second.launch)
    assert not record.is_by_another_task_of(first.launch)


@pytest.mark.parametrize(
    "place",
    [
        find(),
        find("torchrun --nproc-per-node 8 train.py --nnodes 2"),
        find("torchrun --nnodes 1:1 train.py"),
        find("torchrun --standalone train.py", PET_NNODES=2),
        find("python train.py --nnodes 2"),
        find("horovodrun -np 2 -H localhost:2 python train.py"),
        find(WORLD_SIZE=8),
        find(RANK="", WORLD_SIZE="²", TF_CONFIG="[", SLURM_STEP_NUM_TASKS="9" * 5000),
        find(SLURM_JOB_ID=7, SLURM_JOB_NUM_NODES=1, SLURM_NTASKS=4, SLURM_PROCID=0),
        find(SLURM_JOB_ID=7, SLURM_JOB_NUM_NODES=2, SLURM_STEP_NUM_TASKS=1),
    ],
)
def test_a_job_of_one_task_on_one_host_is_alone(place):
    assert place.is_alone and not place.launch.id


def test_several_tasks_may_share_one_host_and_one_task_may_have_several():
    for place in find(**srun(1, nodes=1)), find(RANK=1, WORLD_SIZE=4, MASTER_ADDR="localhost"):
        assert (place.tasks, place.several_hosts) == (4, False)
    for place in (
        find("srun python train.py", SLURM_JOB_ID=7, SLURM_JOB_NUM_NODES=2),
        find("horovodrun -np 2 -H localhost:1,b:1 python train.py"),
        find("horovodrun -np 2 --hostfile hosts python train.py"),
    ):
        assert (place.tasks, place.several_hosts) == (1, True)


def test_an_elastic_torchrun_s_tasks_have_no_numbers():
    place = find("torchrun --nnodes 2:4 --node-rank 0 --rdzv-backend c10d --rdzv-endpoint a t.py")
    assert (place.tasks, place.launch.task) == (2, None)
    assert LeaseRecord(number=0, launch=place.launch).is_by_another_task_of(place.launch)


ONE_TASK = {"SLURM_JOB_ID": 7}
POD = {"PET_NNODES": 2, "PET_NODE_RANK": 0, "MASTER_ADDR": "a-master-0"}


@pytest.mark.parametrize(
    ("earlier", "state", "later", "continues"),
    [
        (srun(0), "succeeded", srun(1, SLURM_RESTART_COUNT=1), True),
        (srun(0), "held", srun(1, SLURM_RESTART_COUNT=1), True),
        (srun(0), "left", srun(1, step=1), True),
        (srun(0), "succeeded", srun(1, step=1), False),
        (srun(0), "left", srun(1, job=8), False),
        (srun(0), "left", srun(1, job=8, SLURM_RESTART_COUNT=1), False),
        (ONE_TASK, "left", ONE_TASK | {"SLURM_RESTART_COUNT": 1}, True),
        (ONE_TASK, "left", ONE_TASK, False),
        (POD, "left", POD, True),
        (POD, "succeeded", POD, False),
        (POD, "left", POD | {"MASTER_ADDR": "b-master-0"}, False),
        ({"TRAINING_JOB_NAME": "a"}, "held", {"TRAINING_JOB_NAME": "a"}, True),
        ({"TRAINING_JOB_NAME": "a"}, "held", {"TRAINING_JOB_NAME": "b"}, False),
        ({}, "left", {}, False),
    ],
)
def test_only_the_same_job_started_again_continues_a_run(earlier, state, later, continues):
    record = LeaseRecord(number=0, launch=find(**earlier).launch, state=state)
    assert record.is_of_an_earlier_start_of(find(**later).launch) == continues


def test_the_example_s_pods_all_give_one_command_and_the_token():
    import yaml

    job = yaml.safe_load((ROOT / "examples" / "pytorchjob.yaml").read_text())
    master, worker = job["spec"]["pytorchReplicaSpecs"].values()
    assert master["template"] == worker["template"]
    (container,) = master["template"]["spec"]["containers"]
    assert container["name"] == "pytorch"  # the operator gives its variables to no other
    assert [entry["name"] for entry in container["env"]] == ["SMDEBUG_STREAM_TOKEN"]
    place = find(shlex.join(container["args"]), **POD | {"PET_NNODES": 1 + worker["replicas"]})
    assert place.tasks == 4


@pytest.mark.parametrize(
    "place",
    [
        find("torchrun --nnodes 2 --rdzv-endpoint [fd00::1]:29400 t.py"),
        find("torchrun --nnodes 2 --rdzv-endpoint fd00::1:29400 t.py"),
        find("torchrun --nnodes 2 --rdzv-endpoint [fd00::1] --master-port 29400 t.py"),
        find("torchrun --nnodes 2 --master-addr fd00::1 --master-port 29400 t.py"),
        find("torchrun --nnodes 2 --master-port 29400 t.py", MASTER_ADDR="[fd00::1]"),
    ],
)
def test_torchruns_ipv6_endpoint_is_read_as_torchrun_reads_it(place):
    assert place.first_host == "fd00::1"
    assert place.launch == find("torchrun --nnodes 2 --rdzv-endpoint localhost:29400 t.py").launch


@pytest.mark.parametrize(("host", "is_remote"), [("fd00::1", True), ("0:0::1", False)])
def test_an_ipv6_host_is_known_in_variables_too(host, is_remote):
    workers = {"worker": [f"[{host}]:1", f"[{host}]:2"]}
    for place in (
        find(TF_CONFIG=json.dumps({"cluster": workers, "task": {"type": "worker", "index": 1}})),
        find(RANK=1, WORLD_SIZE=2, MASTER_ADDR=host),
        find(RANK=1, WORLD_SIZE=2, MASTER_ADDR=f"[{host}]"),
    ):
        assert (place.first_host, place.several_hosts) == (host, is_remote)
