"""The examples, and the package as users install it."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import numpy as np
import pytest
from support import JOBS, ROOT, alarms, assert_stored_once, run_job, torchrun

import smdebug_stream as ss

EXAMPLES = ROOT / "examples"


def build_wheel(folder):
    """From a copy of the checkout, so that the build leaves nothing in it."""
    leftovers = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=leftovers)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", folder]
    built = subprocess.run(build, check=True, capture_output=True, text=True)
    assert "Warning" not in built.stdout + built.stderr
    [wheel] = (folder / "dist").glob("*.whl")
    return wheel


def install(wheel, environment):
    """Returns the folder of its programs. It borrows our dependencies, but not our own package."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", wheel], check=True)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment / "bin"


def test_the_demo_from_a_wheel_installed_outside_the_checkout(tmp_path):
    wheel = build_wheel(tmp_path / "source")
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("smdebug_stream/**/*.py")}
    rules = {f"smdebug_stream/{path.relative_to(ROOT)}" for path in ROOT.glob("operators/**/*.py")}
    views = ROOT.glob("smdebug_stream/views/**/*.*")
    page = {str(path.relative_to(ROOT)) for path in views if path.suffix != ".pyc"}
    assert modules | rules | page <= set(zipfile.ZipFile(wheel).namelist())

    programs = install(wheel, tmp_path / "environment")
    job = [programs / "python", "-m", "torch.distributed.run"]
    job += torchrun(EXAMPLES / "digits.py", "--epochs", 3, "--fault-epoch", 3)[1:]
    flags = ["--out", "run", "--rule", EXAMPLES / "loss_gap.py"]
    command = [programs / "smdebug-stream", "run", *flags, "--", *job]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stderr
    verdict = "non-finite values began on rank 1, step 61, in outputs/standardise (forward)"
    assert verdict in result.stderr
    assert "monitor: no problems" in result.stderr
    assert "loss_gap" in {metric.name for metric in ss.open_run(tmp_path / "run").metrics()}
    follow = [sys.executable, EXAMPLES / "follow.py", tmp_path / "run"]
    followed = subprocess.check_output(follow, text=True)
    assert "train step 60: loss" in followed and "critical: non-finite" in followed


def test_an_unchanged_trainer_script(tmp_path):
    """With a tiny model of the same kind as the example's, so that nothing is downloaded."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    model = tmp_path / "model"
    tokenizer = ByteLevelBPETokenizer()
    text = (EXAMPLES / "digits.py").read_text()
    tokenizer.train_from_iterator([text], vocab_size=300, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(model)
    tiny = GPT2Config(vocab_size=300, n_embd=16, n_layer=2, n_head=2)
    GPT2LMHeadModel(tiny).save_pretrained(model)

    job = torchrun(EXAMPLES / "finetune_gpt2.py", "--model", model, "--steps", 40)
    run_job(tmp_path / "run", job)
    run = ss.open_run(tmp_path / "run")
    steps = list(run.steps())
    evaluations = list(run.steps("eval"))
    assert len(steps) == 40 and alarms(run) == []
    assert {"inputs/input_ids", "gradients/transformer.wte.weight"} <= set(steps[-1].names)
    assert steps[-1].samples.tolist() == [2, 2] and np.isfinite(steps[-1].loss).all()
    assert [step.step for step in evaluations] == [20, 40]
    assert np.isfinite(evaluations[0].loss).all()


def test_an_unchanged_keras_script_with_the_bus_on_ray(tmp_path):
    """`--stop-on` makes the job wait for Ray."""
    job = [sys.executable, EXAMPLES / "keras_fit.py"]
    result = run_job(tmp_path / "run", job, "--stop-on", "hang", ray=True)
    assert "in threads" not in result.stderr
    assert_stored_once(ss.open_run(tmp_path / "run"), 1, 135)
    assert alarms(tmp_path / "run") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "name", "world", "steps"),
    [
        ([sys.executable], "xgboost_cancer.py", 1, 30),
        (["horovodrun", "-np", "2", "--gloo", sys.executable], "horovod_tape.py", 2, 60),
        (["horovodrun", "-np", "2", "--gloo", sys.executable], "horovod_torch.py", 2, 60),
        (torchrun("")[:-1], "smddp_torch.py", 2, 60),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_frameworks_example_is_recorded_whole_and_quiet(
    tmp_path, launcher, name, world, steps
):
    stand_in = {"PYTHONPATH": str(JOBS / "smddp")}
    run_job(tmp_path / "run", [*launcher, EXAMPLES / name], env=stand_in)
    assert_stored_once(ss.open_run(tmp_path / "run"), world, steps)
    assert alarms(tmp_path / "run") == []
