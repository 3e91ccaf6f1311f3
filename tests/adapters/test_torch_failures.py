"""What the PyTorch adapter adds to an exception's evidence: the layer, the batch and the sample."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from smdebug_stream.pytorch import Hook
from smdebug_stream.rank import process

BATCH, LENGTH, WORDS, STEPS, BAD_SAMPLE = 4, 6, 11, 4, 2
ORDER = list(range(BATCH * STEPS))[::-1]
BAD_ITEM = ORDER[-BATCH + BAD_SAMPLE]


class Mixer(nn.Module):
    trouble = staticmethod(lambda x: x)

    def forward(self, x):
        return self.trouble(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 3), nn.Linear(3, WORDS)
        self.body = nn.Sequential(nn.Tanh(), Mixer())

    def forward(self, tokens):
        return self.head(checkpoint(self.body, self.embed(tokens), use_reentrant=False))


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gather(logits, labels):
    return logits.gather(-1, labels.unsqueeze(-1)).mean()


def one_hot(logits, labels):
    return (logits * F.one_hot(labels, WORDS)).mean()


def tokens(length=LENGTH):
    return torch.ones(BATCH, length, dtype=torch.long)


class Job:
    def __init__(self):
        self.net = Net()
        self.optimizer = torch.optim.Adam(self.net.parameters(), foreach=False)

    def step(self, inputs, labels, loss=cross_entropy):
        self.optimizer.zero_grad()
        loss(self.net(tokens=inputs), labels).backward()
        self.optimizer.step()

    def warm_up(self):
        for length in (9, LENGTH, LENGTH, 5, LENGTH):
            self.step(tokens(length), tokens(length))

    def epoch(self, column, value, loss=cross_entropy):
        data = torch.ones(len(ORDER), 2, LENGTH, dtype=torch.long)
        data[ORDER[-BATCH], 1, 0] = -100 if loss is cross_entropy else 1
        data[BAD_ITEM, column, 3] = value
        for batch in DataLoader(data, BATCH, sampler=ORDER):
            self.step(batch[:, 0], batch[:, 1], loss)


@pytest.fixture
def job(bus, request):
    running = bus(config=getattr(request, "param", None))
    with running.as_rank(), Hook():
        yield Job()
    assert running.finish().events("fault") == []


def failure_of(action, *arguments):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        action(*arguments)
    return process.recorder().explain(caught.value)


def test_the_layer_and_the_shape_in_training_and_in_evaluation(job):
    job.warm_up()
    job.net.body[1].trouble = out_of_memory
    shapes = [{"name": "inputs/tokens", "shape": [BATCH, 500], "usual": [BATCH, LENGTH]}]
    failure = failure_of(job.step, tokens(500), tokens(500))
    assert (failure["layer"], failure["inputs"]) == ("body.1", shapes)
    assert failure["line"].endswith("in out_of_memory") and "mode" not in failure
    with torch.no_grad():
        failure = failure_of(lambda: job.net.eval()(tokens=tokens(500)))
    assert (failure["layer"], failure["inputs"], failure["mode"]) == ("body.1", shapes, "eval")


def test_a_failure_in_the_backward_pass_or_the_optimizer(job):
    def fail_in_backward(x):
        x.register_hook(out_of_memory)
        return x

    job.warm_up()
    job.net.head.weight.register_hook(lambda gradient: None)  # so that ours stay on too
    job.net.body[1].trouble = fail_in_backward
    failure = failure_of(job.step, tokens(50), tokens(50))
    assert failure["phase"] == "backward" and failure["last_gradient"].startswith("head.")
    assert failure["inputs"][0]["shape"] == [BATCH, 50] and "layer" not in failure

    del job.net.body[1].trouble
    job.optimizer.state[job.net.head.bias]["exp_avg"] = torch.zeros(2)
    assert failure_of(job.step, tokens(), tokens())["layer"] == "head"


def test_a_model_that_is_not_trained_is_named_by_its_class(job):
    job.warm_up()
    teacher = Net()
    teacher.body[1].trouble = out_of_memory
    assert failure_of(teacher, tokens())["layer"] == "Net.body.1"


@pytest.mark.parametrize(
    ("column", "loss", "expected"),
    [
        (1, cross_entropy, {"tensor": "target", "limit": WORDS, "value": 77}),
        (1, gather, {"tensor": "labels", "limit": WORDS, "value": 77}),
        (1, one_hot, {"tensor": "labels"}),
        (0, cross_entropy, {"tensor": "inputs/tokens", "limit": WORDS}),
    ],
)
def test_the_sample_is_named_and_its_value_only_if_the_error_quotes_it(job, column, loss, expected):
    sample = failure_of(job.epoch, column, 77, loss)["sample"]
    assert sample == {"sample": BAD_SAMPLE, "item": BAD_ITEM, **expected}


@pytest.mark.parametrize("job", ["[capture]\nkeep_batches = true"], indirect=True)
def test_a_token_is_quoted_if_batches_may_be_stored(job):
    failure = failure_of(job.epoch, 0, -3)
    assert (failure["layer"], failure["sample"]["value"]) == ("embed", -3)


def test_after_a_device_side_assert_only_a_copy_on_the_host_is_read(job, monkeypatch):
    """The meta device stands in for a GPU: its tensors' values can't be read either."""

    def kernel(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def step(labels):
        F.cross_entropy(job.net(tokens())[:, 0], labels.to("meta"))

    job.warm_up()
    monkeypatch.setattr(torch._C._nn, "cross_entropy_loss", kernel)
    assert failure_of(step, torch.tensor([0, 1, 2, WORDS]))["sample"]["sample"] == 3
    assert "sample" not in failure_of(step, torch.zeros(BATCH, dtype=torch.long, device="meta"))


def test_explaining_an_exception_keeps_no_tensor_alive(job):
    job.warm_up()
    job.net.body[1].trouble = out_of_memory
    held = torch.ones(3)
    reference = weakref.ref(held)
    gc.disable()
    try:
        job.step(tokens(), tokens())
    except torch.OutOfMemoryError as error:
        assert process.recorder().explain(error)["layer"] == "body.1"
        del held
        assert reference() is None
    else:
        pytest.fail("the step did not fail")
    finally:
        gc.enable()
