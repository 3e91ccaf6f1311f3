"""The checkpoints that real scripts save, as the run then lists them."""

import dataclasses
import io
import os
import shutil
import tempfile
import time

import fsspec
import numpy as np
import pytest
import torch
from support import cli, python, run_job, torchrun, with_packages_of

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook
from smdebug_stream.rank.checkpoints import reporter
from smdebug_stream.rank.checkpoints.contents import contents_of
from smdebug_stream.views.triage.checkpoints import describe, last_sound, survey


def listed(run, folder):
    assert run.events("fault") == []
    return [
        (each.step, each.name.replace(f"{folder}/", ""), each.fate)
        for each in survey(run).checkpoints
    ]


def test_each_way_to_save_in_a_job_with_a_nan_and_a_kill(tmp_path):
    run_job(tmp_path / "run", torchrun("saving.py", "ranks", tmp_path), status=1)
    run = ss.open_run(tmp_path / "run")
    assert listed(run, tmp_path) == [
        (0, "sharded", "kept"),
        (1, "async", "kept"),
        (2, "parts/ (0.pt, 1.pt)", "kept"),
        (3, "model.safetensors", "kept"),
        (4, "open.pt", "kept"),
        (5, "last.pt", "overwritten"),
        (7, "last.pt", "overwritten"),
        (9, "late.pt", "kept"),
        (10, "last.pt", "unfinished"),
    ]
    told = describe(run)
    assert [each.replace(f"{tmp_path}/", "") for each in told[:4]] == [
        "The last sound checkpoint is open.pt, saved at step 4.",
        "last.pt, saved at step 7, was sound too, but the save at step 10 may have overwritten it.",
        "The save of last.pt at step 10 was not seen to end.",
        "Spoilt, because of the non_finite alert at step 8: late.pt, saved at step 9.",
    ]
    explained = cli("explain", run.location).stdout
    assert all(sentence in explained for sentence in told)


def test_hugging_faces_trainer_and_lightning(tmp_path):
    run_job(tmp_path / "run", python("saving.py", "trainers", tmp_path))
    *trainers, lightnings = listed(ss.open_run(tmp_path / "run"), tmp_path)
    assert trainers == [
        (1, "hf/checkpoint-2", "deleted"),
        (3, "hf/checkpoint-4", "kept"),
        (5, "hf/checkpoint-6", "kept"),
    ]
    assert lightnings[1:] == ("checkpoints/epoch=0-step=8.ckpt", "kept")


@pytest.mark.slow
def test_deepspeed(tmp_path):
    job = torchrun("saving.py", "zero", tmp_path, world=1)
    run_job(tmp_path / "run", job, env=with_packages_of("deepspeed") | {"DS_ACCELERATOR": "cpu"})
    found = listed(ss.open_run(tmp_path / "run"), tmp_path)
    assert found == [(0, "global_step1", "kept"), (1, "best", "kept")]


def test_keras_and_tensorflow(bus, tmp_path):
    import keras
    import tensorflow as tf

    from smdebug_stream.tensorflow import KerasHook

    running = bus()
    with running.as_rank(), KerasHook():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        data = np.ones((8, 4)), np.ones(8), 4
        saving = keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras"))
        model.fit(*data, epochs=2, callbacks=[saving], verbose=0)
        model.fit(*data, verbose=0)
        model.save_weights(tmp_path / "a.weights.h5")
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model), tmp_path, max_to_keep=1)
        for _ in range(2):
            model.fit(*data, verbose=0)
            manager.save()
    assert listed(running.finish(), tmp_path) == [
        (1, "1.keras", "kept"),
        (3, "2.keras", "kept"),
        (5, "a.weights.h5", "kept"),
        (7, "ckpt-1", "deleted"),
        (9, "ckpt-2", "kept"),
    ]


def test_xgboost(bus, tmp_path):
    import xgboost

    import smdebug_stream.xgboost as smd

    running, data = bus(), xgboost.DMatrix(np.eye(4), np.arange(4))
    with running.as_rank(), smd.Hook() as hook:
        booster = xgboost.train({}, data, 3, evals=[(data, "train")], callbacks=[hook])
        booster.save_model(tmp_path / "trees.json")
    assert listed(running.finish(), tmp_path) == [(2, "trees.json", "kept")]


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.gain * x


@pytest.fixture
def trained(bus):
    """Trains for a step before each of the functions that it is given, which get the state."""

    def train(*savers):
        running = bus()
        with running.as_rank(), Hook():
            model = Scale()
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
            for save in savers:
                optimizer.zero_grad()
                model(torch.randn(4)).square().sum().backward()
                optimizer.step()
                save({name: value.clone() for name, value in model.state_dict().items()})
        return running.finish()

    return train


def test_files_streams_renames_and_errors(trained, tmp_path):
    def to_a_descriptor(state):
        descriptor, name = tempfile.mkstemp(dir=tmp_path)
        with os.fdopen(descriptor, "wb") as file:
            torch.save(obj=state, f=file)
        shutil.move(name, tmp_path / "a")

    def to_a_folder(state):
        (tmp_path / "draft").mkdir()
        torch.save(state, tmp_path / "draft" / "model")
        (tmp_path / "draft").rename(tmp_path / "b")

    def keeping_the_last(state):
        os.rename(src=tmp_path / "a", dst=tmp_path / "a.old")
        torch.save(state, tmp_path / "a")

    def to_a_url(state):
        store = fsspec.filesystem("memory")
        with fsspec.spec.AbstractBufferedFile(store, "bucket/c?token=12345678", "wb") as file:
            torch.save(state, file)

    def failing(state):
        with pytest.raises(RuntimeError, match="does not exist"):
            torch.save(state, tmp_path / "nowhere" / "d")

    run = trained(
        to_a_descriptor,
        to_a_folder,
        keeping_the_last,
        lambda state: torch.save(state, io.BytesIO()),
        to_a_url,
        failing,
    )
    assert listed(run, tmp_path) == [
        (0, "a.old", "kept"),
        (1, "b/model", "kept"),
        (2, "a", "kept"),
        (4, "memory://bucket/c?token=***", "kept"),
        (5, "nowhere/d", "failed"),
    ]


def test_a_save_at_every_step_does_not_flood_the_run(trained, tmp_path):
    def save(state):
        torch.save(state, tmp_path / "draft")
        os.replace(tmp_path / "draft", tmp_path / "last.pt")

    began = time.monotonic()
    run = trained(*[save] * 400)
    allowed = reporter.MAX_ALLOWANCE + 2 * (time.monotonic() - began) + 1
    assert sum(len(each.data["saves"]) for each in run.events("checkpoint")) <= 4 * allowed
    assert listed(run, tmp_path)[-1] == (399, "last.pt", "kept")
    assert last_sound(survey(run)).step == 399


@dataclasses.dataclass
class State:
    step: int
    model: dict


def test_a_models_state_is_told_from_other_things():
    model = torch.nn.Linear(2, 2)
    optimizer, values = torch.optim.Adam(model.parameters()), torch.ones(2)
    cycle = []
    cycle.append(cycle)
    cases = {
        "weights": [model, list(model.parameters()), State(1, model.state_dict())],
        "optimizer": [optimizer, {"step": 1, "adam": optimizer.state_dict()}],
        None: [values, [values] * 100, {"logits": values, "weight": 0.5}, cycle, "text"],
    }
    for expected, saved in cases.items():
        assert {contents_of(each, "weight".__eq__) for each in saved} == {expected}
