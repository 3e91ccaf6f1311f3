"""How smdebug's scripts treat hooks: several to a process, read back, assigned to, never closed."""

import json
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import xgboost
from support import ENGINE, alarms

import smdebug_stream as ss
import smdebug_stream.pytorch as smd
import smdebug_stream.xgboost as boosting
from smdebug_stream.compat import stored_trial
from smdebug_stream.rank import process
from smdebug_stream.trials import create_trial

EVERY_STEP = {"save_config": smd.SaveConfig(save_interval=1)}
WEIGHTS = {"include_collections": ["weights"], **EVERY_STEP}
FEATURES = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
TARGETS = FEATURES @ np.array([3, -2, 1, 0], "float32") - 5


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(ENGINE, "threads")
    monkeypatch.chdir(tmp_path)
    yield
    while recorder := process.recorder():
        recorder.close()
    smd.del_hook()
    boosting.del_hook()


class Training:
    """`weights` has the model's, as each step began."""

    def __init__(self, hook):
        self.model = torch.nn.Linear(4, 1)
        self.criterion = torch.nn.MSELoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.weights = []
        hook.register_module(self.model)
        hook.register_loss(self.criterion)

    def run(self, steps):
        for _ in range(steps):
            self.weights.append(self.model.weight.tolist())
            self.optimizer.zero_grad()
            output = self.model(torch.from_numpy(FEATURES))
            self.criterion(output[:, 0], torch.from_numpy(TARGETS)).backward()
            self.optimizer.step()
        return self


def saved_weights(folder):
    values = create_trial(folder, timeout=30).tensor("Linear_weight").values()
    return [values[step].tolist() for step in range(len(values))]


def boost(hook, rounds, data=None, **parameters):
    data = data or xgboost.DMatrix(FEATURES, TARGETS)
    parameters = {"max_depth": 3, "nthread": 1, **parameters}
    evals = [(data, "train")]
    return xgboost.train(parameters, data, rounds, evals=evals, callbacks=[hook], verbose_eval=0)


# Several hooks


def test_each_folder_gets_its_own_run_and_a_hook_goes_on_when_it_is_used_again(caplog):
    first_hook = smd.Hook("first", **WEIGHTS)
    first = Training(first_hook).run(3)
    with pytest.raises(ss.Error, match="choose another folder"):
        Path("taken", "stats").mkdir(parents=True)
        smd.Hook("taken")
    first.run(1)  # a hook that could not be made has ended nothing

    second_hook = smd.Hook("second", **WEIGHTS)
    assert ss.open_run("first").finished
    second = Training(second_hook).run(30)
    first_hook.save_scalar("late", 1)
    first_hook.save_scalar("later", 1)
    assert [record.args[0] for record in caplog.records] == ["late"]

    first_hook.register_module(first.model)
    first.run(2)
    first_hook.close()
    second_hook.close()
    assert saved_weights("first") == first.weights
    assert saved_weights("second") == second.weights
    assert create_trial("first").tensor("MSELoss_output_0").steps() == list(range(6))
    assert [step.step for step in ss.open_run("first").steps()] == list(range(6))
    assert alarms("first") == alarms("second") == []
    with pytest.raises(ss.Error, match="already holds a run"):
        smd.Hook("second")


def test_a_sweep_may_keep_a_model_that_has_diverged():
    diverged = Training(smd.Hook("first")).run(1)
    diverged.model.weight.data[0, 0] = np.nan
    with smd.Hook("second") as hook:
        Training(hook).run(3)
    steps = ss.open_run("second").steps()
    assert [len(step.select("weights/*").names) for step in steps] == [2, 2, 2]
    assert alarms("second") == []

    with smd.Hook("third"):  # it is found again as it trains, though nothing registers it
        diverged.run(3)
    assert [(alert.rule, alert.step) for alert in alarms("third")] == [("non_finite", 0)]


def test_a_cell_that_is_run_again_goes_on_unless_it_deletes_its_folder():
    before = Training(smd.Hook("run", **WEIGHTS)).run(2)
    again = Training(smd.Hook("run", **WEIGHTS)).run(2)
    assert saved_weights("run") == before.weights + again.weights

    shutil.rmtree("run")
    afresh = Training(smd.Hook("run", **WEIGHTS)).run(3)
    assert saved_weights("run") == afresh.weights


def test_another_frameworks_hook_has_its_own_run_beside_the_first():
    hook = smd.Hook("net", **WEIGHTS)
    net = Training(hook).run(2)
    boost(boosting.Hook("trees", **EVERY_STEP), 3)
    net.run(2)
    assert smd.Hook()._recorder is hook._recorder
    assert saved_weights("net") == net.weights
    assert create_trial("net").tensor_names(regex="rmse") == []
    assert create_trial("trees").tensor("train-rmse").steps() == [0, 1, 2]
    assert create_trial("trees").tensor_names() == ["train-rmse"]


def test_under_run_all_hooks_share_it_and_each_framework_keeps_its_choices(bus, caplog):
    running = bus()
    with running.as_rank():
        first = Training(smd.Hook("first", **WEIGHTS)).run(2)
        boost(boosting.Hook("first", **EVERY_STEP), 2)
        first.run(1)
        assert not caplog.records
        with smd.Hook("second") as hook:
            Training(hook).run(2)
    assert "goes on from step 5" in caplog.text
    trial = create_trial("first", timeout=30)
    assert trial.path == running.out and not Path("first").exists()
    assert trial.tensor("Linear_weight").steps() == [0, 1, 4]
    assert trial.tensor("train-rmse").steps() == [2, 3]
    assert [step.step for step in running.finish().steps()] == list(range(7))
    assert trial.tensor_names(collection="losses") == ["MSELoss_output_0", "train-rmse"]


def test_get_hook_gives_the_latest_and_makes_none_that_is_closed(monkeypatch):
    monkeypatch.setenv("SMDEBUG_STREAM_DISABLE", "1")
    smd.Hook("first")
    hook = smd.Hook("second")
    assert smd.get_hook() is smd.get_hook(create_if_not_exists=True) is hook
    assert pickle.loads(pickle.dumps(hook)) is not smd.get_hook()
    hook.close()
    assert smd.get_hook() is hook and smd.get_hook(create_if_not_exists=True) is None


# Reading at once


def test_a_trial_has_all_that_its_own_process_has_saved(bus, monkeypatch):
    monkeypatch.setattr("smdebug_stream.rank.full_tensors.INLINE_BYTES", 1000)
    running = bus()
    with running.as_rank(), smd.Hook(**WEIGHTS) as hook:
        training = Training(hook).run(2)
        hook.save_tensor("large", np.arange(5000))
        trial = create_trial(running.out, timeout=30)
        assert trial.steps() == [0, 1] and trial.tensor("large").value(1).size == 5000
        hook.save_scalar("after_reading", 7)
        training.run(1)
        assert trial.steps() == [0, 1, 2] and trial.tensor("scalar/after_reading").value(1) == 7
        assert trial.tensor("Linear_weight").value(1).tolist() == training.weights[1]

        running.host.abandon()
        monkeypatch.setattr(stored_trial, "OWN_WRITES_SECONDS", 0.1)
        training.run(1)
        assert trial.steps() == [0, 1, 2]
        monkeypatch.setattr(time, "sleep", pytest.fail)  # it has waited in vain once
        assert trial.steps() == [0, 1, 2]
        monkeypatch.undo()
        hook._recorder.sender.close(timeout=0)


def test_a_trial_keeps_what_is_added_to_its_collections_and_ignores_spaces_around_its_path():
    hook = smd.Hook("run", include_collections=["weights", "biases"], **EVERY_STEP)
    training = Training(hook).run(1)
    trial = create_trial(" run \n", timeout=5)
    assert trial.name == "run"
    trial.collection("new").include("bias")
    trial.collection("weights").include("Loss")
    hook.save_tensor("extra", np.ones(2), "weights")  # the hook describes its collections anew
    training.run(1)
    assert trial.tensor_names(collection="new") == ["Linear_bias"]
    assert trial.tensor_names(collection="weights") == [
        "Linear_weight",
        "MSELoss_output_0",
        "extra",
    ]


@pytest.mark.parametrize("given", [None, "elsewhere/board"])
def test_tensorboards_folder_is_there_when_training_returns(given, monkeypatch):
    monkeypatch.setattr("smdebug_stream.launcher.host.TensorBoardExport._run", id)
    boost(boosting.Hook("run", export_tensorboard=True, tensorboard_dir=given), 2)
    assert Path(given or "run/tensorboard").is_dir()


# SageMaker


@pytest.mark.parametrize(("host", "rank", "run"), [("a", 0, "run"), ("b", 1, "run/b")])
def test_with_no_token_each_sagemaker_host_keeps_a_run_and_says_so(
    host, rank, run, monkeypatch, capfd
):
    """SageMaker is stood in for by its variables."""
    monkeypatch.setenv("SM_HOSTS", json.dumps(["a", "b"]))
    monkeypatch.setenv("SM_CURRENT_HOST", host)
    with smd.Hook("run", include_workers="all", **WEIGHTS) as hook:
        training = Training(smd.Hook("run")).run(3)
        assert hook._recorder.link.address.startswith("127.0.0.1:")
        assert saved_weights("run") == training.weights
    said = capfd.readouterr().err
    assert said.count("hosts are not compared") == 1
    assert f"No step came from rank {1 - rank}" in said and "no fault found" not in said
    assert ss.open_run(run).table("steps")["rank"].to_pylist() == [rank] * 3
    assert alarms(run) == []


# Arguments as attributes


def test_arguments_can_be_read_back(monkeypatch):
    monkeypatch.setenv("SMDEBUG_STREAM_DISABLE", "1")
    plain = smd.Hook("run")
    assert plain.include_collections == ["losses"] and plain.reduction_config.save_raw_tensor
    assert (plain.save_all, plain.dry_run, plain.save_all_workers) == (False, False, False)
    assert (plain.include_regex, plain.tensorboard_dir) == (None, None)
    assert boosting.Hook("run").save_config == smd.SaveConfig(save_interval=10)

    reductions = smd.ReductionConfig(["max"])
    chosen = [["weights"], "mine"]
    made = smd.Hook("run", True, None, True, reductions, None, ["relu"], chosen, True, "all")
    for hook in (made, pickle.loads(pickle.dumps(made))):
        assert hook.include_collections == ["losses", "weights", "mine", "default", "all"]
        assert (hook.save_all, hook.dry_run, hook.save_all_workers) == (True, True, True)
        assert (hook.include_regex, hook.tensorboard_dir) == (["relu"], "run/tensorboard")
        assert hook.reduction_config == reductions


def test_a_wrong_value_is_refused_as_it_is_assigned(monkeypatch):
    monkeypatch.setenv("SMDEBUG_STREAM_DISABLE", "1")
    wrong = {"save_config": 5, "reduction_config": "max", "include_regex": "("}
    for name, value in {**wrong, "include_collections": [5]}.items():
        with pytest.raises(ss.Error, match="must be|not a regular expression"):
            setattr(smd.Hook("run"), name, value)
    with pytest.warns(UserWarning, match="saved whole"):
        boosting.Hook("run").reduction_config = smd.ReductionConfig(["max"])


def test_what_is_assigned_holds_from_the_next_step(bus):
    running = bus()
    with running.as_rank(), smd.Hook() as hook:
        hook.save_config = smd.SaveConfig(save_interval=2)
        hook.reduction_config = smd.ReductionConfig(["max"])
        hook.include_collections.append("weights")
        training = Training(hook).run(3)
        hook.include_collections = ["biases"]
        hook.include_regex = "^Linear_output"
        training.run(2)
        hook.dry_run = True
        training.run(2)
        hook.dry_run = False
        hook.save_all = True
        training.run(2)
    trial = create_trial(running.finish().location)
    weight = trial.tensor("Linear_weight")
    assert weight.steps() == [0, 2, 8]
    assert weight.reduction_values(2) == {("max", False): max(training.weights[2][0])}
    assert trial.tensor("Linear_bias").steps() == trial.tensor("Linear_output_0").steps() == [4, 8]


# XGBoost's values


def test_trees_and_shap_values_are_xgboosts_own(bus):
    kinds = (TARGETS > -5).astype(int) + (FEATURES[:, 3] > 0)
    table = np.column_stack([FEATURES[:, 0], kinds * 2 % 3])
    data = xgboost.DMatrix(table, kinds, feature_types=["q", "c"], enable_categorical=True)
    data.set_label(np.where(FEATURES[:, 0] > 1, 2 - kinds, kinds))
    running = bus()
    collections = ["trees", "average_shap", "full_shap", "losses"]
    with running.as_rank():
        hook = boosting.Hook(train_data=data, include_collections=collections, **EVERY_STEP)
        classes = {"objective": "multi:softprob", "num_class": 3, "eval_metric": ["merror", "auc"]}
        model = boost(hook, 2, data, **classes)
    trial = create_trial(running.out, timeout=30)
    hook.close()
    assert trial.tensor_names(collection="losses") == ["train-merror"]

    frame = model.trees_to_dataframe().query("Tree >= 3")
    assert frame["Category"].notna().any() and frame["Split"].notna().any()
    frame["Category"] = frame["Category"].map(",".join, na_action="ignore")
    for column in ("Tree", "Node", "Split", "Gain", "Cover"):
        expected = frame[column].to_numpy(float)
        np.testing.assert_allclose(trial.tensor(f"trees/{column}").value(1), expected, rtol=1e-6)
    for column in ("ID", "Feature", "Yes", "No", "Missing", "Category"):
        assert list(trial.tensor(f"trees/{column}").value(1)) == list(frame[column].fillna("nan"))

    shap = model.predict(data, pred_contribs=True)
    names = ("f0", "f1", "bias")
    averages = [trial.tensor(f"average_shap/{name}").value(1).item() for name in names]
    assert averages == pytest.approx(shap.mean(axis=(0, 1)), abs=1e-6)
    assert sum(averages) == pytest.approx(model.predict(data, output_margin=True).mean(), abs=1e-5)
    assert np.array_equal(trial.tensor("full_shap/bias").value(1), shap[..., -1])
