"""Training data stays on its rank unless `keep_batches` is set. Its indices are stored."""

import numpy as np
import pytest
import torch
from support import alarms
from torch import nn
from torch.utils.data import DataLoader

from smdebug_stream.cli import main
from smdebug_stream.pytorch import Hook

BATCH, SAMPLES, SECRET = 4, 48, -7.125
ORDER = [(7 * place + 3) % SAMPLES for place in range(SAMPLES)]


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.log())


def plain(loader):
    return loader


def with_a_look_at_one(loader):
    next(iter(loader))
    return loader


def accelerated(loader):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=1, process_index=0)


def read_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch


def watched(bus, bad_place, feed=plain, micro_batches=1, config=None, **options):
    """The sample at this place of the sampler's order has no logarithm."""
    data = torch.rand(SAMPLES, 2) + 1
    data[ORDER[bad_place], 0] = SECRET
    running = bus(config=config)
    with running.as_rank(), Hook():
        model = Net(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for number, x in enumerate(feed(DataLoader(data, BATCH, sampler=ORDER, **options)), 1):
            model(x.clone()).sum().backward()
            if number % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()
    run = running.finish()
    assert run.events("fault") == []
    [alert] = [each for each in alarms(run) if each.rule == "non_finite"]
    return run, alert


def test_by_default_explain_names_the_sample_and_no_value_is_stored(bus, tmp_path, capsys):
    run, alert = watched(bus, 13)
    assert set(run.table("tensors")["tensor"].to_pylist()) == {"dataset_indices"}
    assert alert.evidence["origin"]["operands"] == [] and str(SECRET) not in alert.message
    assert "in sample 1 of rank 0's batch" in alert.message
    assert main(["explain", run.location]) == 0
    story = capsys.readouterr().out
    assert f"sample 1 of rank 0 is dataset[{ORDER[13]}]" in story
    assert "keep_batches = true" in story
    assert main(["explain", run.location, "--save", str(tmp_path / "repro")]) == 2
    assert "keep_batches = true" in capsys.readouterr().err and not (tmp_path / "repro").exists()


def test_the_batch_is_stored_if_that_is_asked_for(bus, capsys):
    run, alert = watched(bus, 13, config="capture.keep_batches = true")
    assert run.evidence(alert)[0]["inputs/0"][1, 0] == SECRET and str(SECRET) in alert.message
    assert main(["explain", run.location]) == 0
    assert "keep_batches" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bad_place", "options"),
    [
        (13, {"num_workers": 2}),
        (47, {"num_workers": 1}),
        (13, {"micro_batches": 2}),
        (13, {"feed": with_a_look_at_one}),
        (13, {"feed": accelerated}),
        (47, {"feed": accelerated, "micro_batches": 2}),
    ],
)
def test_the_indices_are_those_of_the_steps_own_batches(bus, bad_place, options):
    run, alert = watched(bus, bad_place, **options)
    size = BATCH * options.get("micro_batches", 1)
    first = bad_place // size * size
    indices = run.evidence(alert)[0]["dataset_indices"]
    np.testing.assert_array_equal(indices, ORDER[first : first + size])


def test_no_indices_are_given_where_the_script_reads_ahead(bus):
    run, alert = watched(bus, 13, read_ahead)
    assert run.evidence(alert) == {}
