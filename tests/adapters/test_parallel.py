"""Sharded, pipelined and tensor-parallel jobs: the examples, each with three planted faults."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, alarms, assert_statistics, run_job, torchrun, with_packages_of

import smdebug_stream as ss

tiny_model = runpy.run_path(str(ROOT / "examples" / "parallel" / "tiny_model.py"))


def run_planted(folder, *example, world=2, env=None):
    result = run_job(folder / "run", torchrun("planted.py", *example, world=world), env=env)
    run = ss.open_run(folder / "run")
    assert run.events("fault") == [] and "not seen" not in result.stderr, result.stderr
    assert [step.step for step in run.steps()] == list(range(60))
    return run, {alert.rule: alert for alert in alarms(run)}


def with_deepspeed():
    return with_packages_of("deepspeed") | {"DS_ACCELERATOR": "cpu"}


def first_gradients(seed):
    net = tiny_model["Net"]()
    x, label = next(tiny_model["batches"](seed))
    F.cross_entropy(net(x), label).backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


def assert_first_step_is_right(run, seeds):
    """Against one process that has the whole model. `seeds` are those of the ranks' data."""
    [step] = run.steps(steps=0)
    whole = step.stats.across_ranks()
    by_rank = [first_gradients(seed) for seed in seeds]
    for name, weight in tiny_model["Net"]().named_parameters():
        assert_statistics(whole[f"weights/{name}"], weight.detach().numpy(), name)
        average = torch.stack([each[name] for each in by_rank]).mean(0)
        assert whole[f"gradients/{name}"].count == average.numel(), name
        assert whole[f"gradients/{name}"].l2 == pytest.approx(average.norm().item(), rel=1e-4), name
        if len(set(seeds)) > 1:
            norms = [each[name].norm().item() for each in by_rank]
            assert step[f"local_gradients/{name}"].l2 == pytest.approx(norms, rel=1e-4), name


def assert_blames(found, guilty):
    slow, nan = found["straggler"], found["non_finite"]
    assert (slow.ranks, slow.phase) == ((guilty,), "forward") and 15 < slow.step < 45
    assert (nan.ranks, nan.step, nan.phase) == ((guilty,), 55, "backward")
    assert nan.tensor.startswith("local_gradients/blocks.1.up.")


def assert_drift(found):
    """Two ranks hold the damaged part, so neither is blamed."""
    drift = found["replica_divergence"]
    assert (drift.step, drift.ranks, drift.tensor) == (45, (), "weights/head.weight")


@pytest.mark.slow
def test_hsdp(tmp_path):
    run, found = run_planted(tmp_path, "fsdp.py", world=4)
    assert_first_step_is_right(run, seeds=range(4))
    assert_blames(found, guilty=3)
    assert_drift(found)
    assert "gradient_noise" in run.table("metrics")["name"].to_pylist()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(tmp_path, stage):
    run, found = run_planted(tmp_path, "zero.py", stage, env=with_deepspeed())
    assert_first_step_is_right(run, seeds=range(2))
    assert_blames(found, guilty=1)
    if stage < 3:
        assert_drift(found)
    else:
        assert set(found) == {"straggler", "non_finite"}
    assert "gradient_noise" in run.table("metrics")["name"].to_pylist()
    [signals, _] = next(run.steps(steps=2)).signals
    assert (signals.learning_rates, signals.optimizer_steps) == ((1e-3,), 2)


@pytest.mark.slow
def test_deepspeed_with_accumulation_narrow_floats_and_offloading(tmp_path):
    run_job(tmp_path / "run", torchrun("zero_variants.py"), env=with_deepspeed())
    run = ss.open_run(tmp_path / "run")
    steps = list(run.steps())
    assert run.events("fault") == alarms(run) == [] and len(steps) == 14
    by_rank = [first_gradients(seed) for seed in range(2)]
    for step in steps:
        assert step.loss == pytest.approx(steps[0].loss, rel=0.02), step
        gradients = step.select("gradients/*").across_ranks()
        for name in by_rank[0]:
            # A model whose predecessors are still in memory has a prefix.
            own = gradients.select(f"gradients/*{name}")
            average = (by_rank[0][name] + by_rank[1][name]) / 2
            assert own.count[-1] == average.numel(), (step, name)
            assert own.l2[-1] == pytest.approx(average.norm().item(), rel=0.1), (step, name)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [[], [2]], ids=["DDP", "ZeRO"])
def test_trl_with_lora(tmp_path, stage):
    world = 1 if stage else 2  # Accelerate can't give DeepSpeed several ranks on CPUs
    job = torchrun("lora.py", tmp_path / "out", *stage, world=world)
    run_job(tmp_path / "run", job, env=with_deepspeed())
    run = ss.open_run(tmp_path / "run")
    steps = list(run.steps())
    assert len(steps) == 12 and run.events("fault") == []
    for collection in "gradients", "local_gradients":
        names = steps[-1].select(f"{collection}/*").names
        assert len(names) == 8 and all("lora_" in name for name in names)
    advice = [(alert.step, alert.evidence["cause"]) for alert in alarms(run)]
    assert advice == ([] if stage else [(6, "frozen")])


@pytest.mark.parametrize(
    "world", [2, pytest.param(4, marks=pytest.mark.slow)], ids=["no replica", "FSDP stages"]
)
def test_a_pipeline(tmp_path, world):
    _, found = run_planted(tmp_path, "pipeline.py", world=world)
    assert_blames(found, guilty=world - 1)
    assert set(found) == {"straggler", "non_finite"}


def test_tensor_parallelism(tmp_path):
    run, found = run_planted(tmp_path, "tensor_parallel.py")
    assert_first_step_is_right(run, seeds=[0, 0])
    assert_blames(found, guilty=1)
    assert_drift(found)
    assert len(found) == 3


@pytest.mark.slow
def test_experts_are_not_compared_and_their_router_is(tmp_path):
    result = run_job(tmp_path / "run", torchrun("experts.py"))
    [alert] = alarms(tmp_path / "run")
    assert (alert.step, alert.tensor) == (21, "weights/router.weight")
    assert alert.evidence["cause"] == "exchange" and "passed: duplicate_data" in result.stderr


@pytest.mark.slow
def test_compiled_blocks_under_ddp(tmp_path):
    result = run_job(tmp_path / "run", torchrun(ROOT / "examples" / "parallel" / "compiled.py"))
    assert "no fault found in 60 steps" in result.stderr and "passed: dead_relu" in result.stderr
