"""Wrong exchanges and miscomputed layers, in real jobs under `--recheck 1`."""

import json
import socket
import subprocess

import pytest
from support import alarms, cli, run_job, torchrun

import smdebug_stream as ss


def watch(folder, kind):
    result = run_job(folder / "run", torchrun("arithmetic.py", kind), "--recheck", "1")
    run = ss.open_run(folder / "run")
    run.result = result
    return run


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    return watch(tmp_path_factory.mktemp("ddp"), "ddp")


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    return watch(tmp_path_factory.mktemp("fsdp"), "fsdp")


def firing(run):
    return [alert for alert in alarms(run) if alert.state == "firing"]


def test_a_steady_factor_and_a_single_wrong_exchange_are_named(ddp):
    factor, once, _ = firing(ddp)
    assert (factor.tensor, factor.ranks) == ("gradients/wide.weight", ())
    assert "3 times what it should be" in factor.message and factor.step < 5
    assert (once.rule, once.tensor, once.step) == ("gradient_exchange", "gradients/stem.bias", 20)
    assert "right again" in once.message


def test_a_flipped_bit_is_named_and_a_third_run_says_which_result_was_wrong(ddp):
    alert, host = firing(ddp)[-1], socket.gethostname()
    assert alert.message.startswith(f"rank 1 miscomputed wide at step 25, on cpu of host {host}")
    assert (alert.rule, alert.severity, alert.ranks) == ("silent_corruption", "critical", (1,))
    found = [
        (e.rank, *map(e.data.get, ("step", "wrong_run", "changed")))
        for e in ddp.events("corruption")
    ]
    assert found == [(1, 25, "first", 1), (1, 30, "second", 1)]
    triage = cli("triage", ddp.location, "--json")
    answer = json.loads(triage.stdout)
    assert (triage.returncode, answer["cause"], answer["action"]) == (
        76,
        "corruption",
        "exclude_host",
    )
    assert (answer["hosts"], answer["ranks"], answer["step"]) == ([host], [1], 25)
    replayed = cli("replay", ddp.location, "--json").stdout.splitlines()
    assert [json.loads(line)["id"] for line in replayed] == [each.id for each in ddp.alerts()]


def test_only_stock_layers_without_state_are_run_again(ddp):
    """They are stem, Tanh, LayerNorm, wide and head, in each of two micro-batches."""
    assert {each.rechecked for step in ddp.steps() for each in step.signals} == {10}


def test_fsdp_in_bfloat16_has_its_factor_named_and_a_noisy_kernel_is_not_blamed(fsdp):
    [alert] = firing(fsdp)
    assert alert.rule == "gradient_exchange" and " 2 times what" in alert.message
    assert set(alert.evidence["tensors"]) == {"gradients/wide.weight", "gradients/wide.bias"}
    assert "leaves out some calls of Linear: it is not deterministic on cpu" in fsdp.result.stderr
    assert [each.rechecked for each in list(fsdp.steps())[-1].signals] == [8, 8]


def test_the_job_computes_the_same_and_its_code_and_random_numbers_are_untouched(fsdp):
    alone = subprocess.run(
        torchrun("arithmetic.py", "fsdp"), capture_output=True, text=True, check=True, timeout=200
    )
    assert sorted(fsdp.result.stdout.splitlines()) == sorted(alone.stdout.splitlines())


@pytest.mark.parametrize("share", ["1.5", "-0.1", "nan", "1%"])
def test_a_share_out_of_range_is_refused(share):
    result = cli("run", f"--recheck={share}", "--", "true")
    assert result.returncode == 2 and "give a share from 0 to 1" in result.stderr
