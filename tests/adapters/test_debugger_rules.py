"""Each of SageMaker Debugger's rules on a real run with its fault, and on the healthy twin."""

import time

import numpy as np
import pytest
import torch
import xgboost
from sklearn.datasets import load_digits
from support import alarms
from torch import nn

import smdebug_stream.xgboost
from smdebug_stream.pytorch import Hook
from smdebug_stream.views.export import report

IMAGES, LABELS = load_digits(return_X_y=True)
X = torch.tensor((IMAGES - IMAGES.mean()) / IMAGES.std(), dtype=torch.float32)
Y = torch.tensor(LABELS)


def digits(
    steps=120,
    lr=0.1,
    act=nn.ReLU,
    depth=1,
    gain=1.0,
    bias=None,
    shift=0.0,
    seed=0,
    rows=1400,
    noise=0.0,
    **faults,
):
    hook = Hook()
    torch.manual_seed(seed)
    body = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), act())]
    model, criterion = nn.Sequential(nn.Flatten(), *body, nn.Linear(64, 10)), nn.CrossEntropyLoss()
    for layer in body[::2]:
        nn.init.kaiming_normal_(layer.weight).data.mul_(gain)
    if bias is not None:
        body[0].bias.data[:bias] = -100
    optimizer = torch.optim.SGD(model.parameters(), lr)
    labels = torch.where(torch.rand(len(Y)) < noise, torch.randint(10, Y.shape), Y)
    pool, held_out = torch.randperm(len(X)).split([1400, len(X) - 1400])
    pool = pool[:rows][(labels[pool[:rows]] != 3) | (torch.rand(rows) < faults.get("threes", 1))]
    for step in range(steps):
        batch = pool[torch.randint(len(pool), (128,))]
        if step == faults.get("pause"):
            time.sleep(2.5)
        optimizer.zero_grad()
        loss = criterion(model(X[batch].view(-1, 1, 8, 8) + shift), labels[batch])
        (loss * (torch.nan if step == faults.get("nan") else 1)).backward()
        optimizer.step()
        if faults.get("evaluate") and step % faults["evaluate"] == 0:
            with torch.no_grad():
                criterion(model(X[held_out].view(-1, 1, 8, 8)), labels[held_out])
    hook.close()


def tokens(length=16):
    with Hook():
        model = nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.Linear(64, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(12):
            padded = torch.randint(1, 50, (8, 16)) * (torch.arange(16) < length)
            model(padded).square().mean().backward()
            optimizer.step()


def boosted(columns=64, noise=0.0, **parameters):
    rng = np.random.default_rng(0)
    is_random = rng.random(len(LABELS)) < noise
    labels = np.where(is_random, rng.integers(2, size=len(LABELS)), LABELS % 2)
    features = IMAGES * (np.arange(64) < columns)
    train = xgboost.DMatrix(features[::2], labels[::2])
    held_out = xgboost.DMatrix(features[1::2], labels[1::2])
    with smdebug_stream.xgboost.Hook(validation_data=held_out) as hook:
        options = {"evals": [(train, "train")], "callbacks": [hook], "verbose_eval": False}
        xgboost.train(
            {"objective": "binary:logistic", "nthread": 1, **parameters}, train, 21, **options
        )


WEIGHTS = "collection_names = 'weights'"
SIGMOID = {"act": nn.Sigmoid}
CASES = [
    # the rule, its configuration, the job, what both runs share, and the fault
    ("vanishing_gradient", "", digits, SIGMOID, {"depth": 12, "gain": 0.3}),
    ("exploding_tensor", "", digits, {"steps": 20}, {"nan": 10}),
    ("all_zero", "tensor_regex = '.*2_output'", digits, {"steps": 5}, {"bias": 64}),
    ("unchanged_tensor", WEIGHTS, digits, {"steps": 10}, {"lr": 0}),
    ("tensor_variance", f"{WEIGHTS}\nmax_threshold = 1", digits, {"steps": 5}, {"gain": 10}),
    ("weight_update_ratio", "", digits, {"steps": 30}, {"lr": 1e-12}),
    ("weight_update_ratio", "", digits, {"steps": 12, "act": nn.Tanh}, {"lr": 1e3}),
    ("dead_relu", "threshold_layer = 50", digits, {}, {"bias": 40}),
    ("saturated_activation", "", digits, {"act": nn.Tanh}, {"bias": 40}),
    ("saturated_activation", "", digits, SIGMOID, {"bias": 40}),
    ("poor_weight_initialization", "", digits, {"depth": 3, "steps": 12, "lr": 0.02}, {"gain": 5}),
    ("loss_not_decreasing", "", digits, {}, {"lr": 0}),
    ("overfit", "", digits, {"evaluate": 20, "steps": 100, "lr": 0.03}, {"rows": 30}),
    ("overtraining", "", digits, {"evaluate": 5, "steps": 90}, {"rows": 30, "noise": 0.5}),
    ("class_imbalance", "", digits, {}, {"threes": 0.04}),
    ("stalled_training_rule", "threshold = 1", digits, {"steps": 20}, {"pause": 10}),
    ("check_input_images", "", digits, {"steps": 10}, {"shift": 0.8}),
    ("nlp_sequence_ratio", "", tokens, {}, {"length": 5}),
    ("confusion", "", boosted, {}, {"noise": 0.6}),
    ("feature_importance_overweight", "", boosted, {}, {"columns": 5}),
    ("tree_depth", "", boosted, {}, {"gamma": 50}),
]


def watch(bus, out, rule, settings, job, **options):
    started = bus(out, config=f"[rules.{rule}]\n{settings}")
    with started.as_rank():
        job(**options)
    run = started.finish()
    assert not fired(run, "monitor")
    return run


def fired(run, rule):
    return [alert for alert in alarms(run) if alert.rule == rule]


def passed(run, rule):
    [coverage] = [each.data[rule] for each in run.events("coverage") if rule in each.data]
    return not fired(run, rule) and coverage["checked"]


@pytest.mark.parametrize(
    ("rule", "settings", "job", "shared", "fault"), CASES, ids=[case[0] for case in CASES]
)
def test_it_fires_on_its_fault_and_not_on_the_twin(
    bus, tmp_path, rule, settings, job, shared, fault
):
    assert passed(watch(bus, tmp_path / "healthy", rule, settings, job, **shared), rule)
    assert fired(watch(bus, tmp_path / "faulty", rule, settings, job, **shared | fault), rule)


def test_similar_across_runs_tells_another_seed_from_a_repeat(bus, tmp_path):
    rule = "similar_across_runs"
    watch(bus, tmp_path / "first", rule, "", digits, steps=10)
    settings = f"other_trials = '{tmp_path / 'first'}'"
    assert passed(watch(bus, tmp_path / "repeat", rule, settings, digits, steps=10), rule)
    assert fired(watch(bus, tmp_path / "other", rule, settings, digits, steps=10, seed=1), rule)


def test_create_xgboost_report_gives_the_report_its_importances(bus, tmp_path):
    run = watch(bus, tmp_path / "run", "create_xgboost_report", "", boosted)
    assert not fired(run, "create_xgboost_report")
    assert "Feature importance" in report.page(run)


@pytest.mark.slow
def test_the_next_fold_of_a_cross_validation_is_no_spike(bus):
    started = bus()
    with started.as_rank(), Hook():
        for _ in range(3):
            model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for _ in range(200):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(X[:256]), Y[:256]).backward()
                optimizer.step()
    run = started.finish()
    assert len(list(run.steps())) == 600 and alarms(run) == []
