"""What a job on a GPU must not notice. The GPU is a stand-in, and the reading is torch's."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from probing import make_probe, named
from stand_in_gpu import stand_in_gpu
from support import assert_statistics, wait_until
from torch import nn

from smdebug_stream.pytorch import Hook
from smdebug_stream.pytorch.record.gradients import Gradients
from smdebug_stream.pytorch.replay import tracer
from smdebug_stream.pytorch.tensors import device_statistics, streams
from smdebug_stream.rank.lifecycle import heartbeat
from smdebug_stream.rank.step.block import StepBlock

FOREVER = 1e15
NO_WAIT = "[capture]\ntrace_origin = false\n"
"""Or the host would wait for each forward pass before the optimizer steps."""


@pytest.fixture
def gpu():
    with stand_in_gpu() as gpu:
        yield gpu


@pytest.fixture
def watch(bus, gpu):
    """`with watch() as job:` gives `job.step()`, and afterwards `job.run`."""

    @contextlib.contextmanager
    def watch(config=None):
        running = bus(config=config)
        with running.as_rank(), Hook() as hook:
            yield (job := Job(hook))
        job.run = running.finish()
        job.notes = [event.data["text"] for event in job.run.events("note")]
        assert job.run.events("fault") == []

    return watch


class Job:
    def __init__(self, hook):
        torch.manual_seed(0)
        self.hook = hook
        self.model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def step(self, before_backward=lambda: None):
        self.optimizer.zero_grad()
        self.batch = torch.randn(16, 4)
        loss = self.model(self.batch).square().mean()
        before_backward()
        loss.backward()
        self.optimizer.step()

    def heartbeat(self):
        return self.hook._recorder._heartbeat()


def stall(gpu):
    """The current stream stops, until what is returned is called."""
    gpu._sleep(FOREVER)
    sleep = gpu.current_stream().stall
    return lambda: setattr(sleep, "until", time.perf_counter())


def test_no_thread_waits_for_a_device_that_is_behind(watch, gpu):
    with watch(NO_WAIT + 'tensors = [{ pattern = "inputs/0" }]') as job:
        go_on = stall(gpu)
        for _ in range(3):
            job.step()
        time.sleep(0.05)  # in which the sender's thread looks at the first
        assert gpu.waits == []
        go_on()
    steps = list(job.run.steps())
    assert [step._record.reports[0].clock for step in steps] == ["cuda"] * 3
    assert_statistics(steps[-1]["inputs/0"], job.batch.numpy())
    assert (job.run.tensor("inputs/0", step=2, rank=0) == job.batch.numpy()).all()


@pytest.fixture
def while_waiting(monkeypatch):
    """Takes a function, which is called in place of each sleep of a wait for the forward pass."""
    return lambda action: monkeypatch.setattr(
        tracer, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: action())
    )


def test_by_default_the_update_waits_for_the_forward_pass_and_not_for_the_backward_pass(
    watch, gpu, while_waiting
):
    waits, releases = [], []
    while_waiting(lambda: (waits.append(job.model[0].weight.grad is not None), releases.pop()()))
    with watch() as job:
        job.step(before_backward=lambda: releases.append(stall(gpu)))
        assert waits == [True]
        job.model[0].bias.register_hook(lambda _: releases.append(stall(gpu)))
        job.step()
        assert waits == [True]
        releases.pop()()


def test_a_signal_handlers_exception_in_that_wait_reaches_the_script(watch, gpu, while_waiting):
    def on_alarm():
        go_on()
        raise TimeoutError("the script's own")

    while_waiting(on_alarm)
    with watch() as job:
        go_on = stall(gpu)
        with pytest.raises(TimeoutError, match="the script's own"):
            job.step()


def test_that_wait_has_a_time_limit_and_is_then_given_up(watch, gpu, monkeypatch):
    with watch() as job:
        go_on = stall(gpu)
        monkeypatch.setattr(tracer, "MAX_WAIT", -1)
        job.step()
        monkeypatch.setattr(tracer, "time", None)  # so another wait would be a fault
        job.step()
        monkeypatch.undo()
        go_on()
    assert len(list(job.run.steps())) == 2


def test_a_capture_is_left_alone_while_results_are_awaited(watch, gpu, monkeypatch):
    askers = []
    asks = gpu._asks
    monkeypatch.setattr(gpu, "_asks", lambda: (askers.append(threading.get_ident()), asks()))
    with watch(NO_WAIT) as job:
        go_on = stall(gpu)
        job.step()
        graph = gpu.CUDAGraph()
        with gpu.stream(gpu.Stream()):
            graph.capture_begin()
            job.step()
            job.hook.save_scalar("inside", torch.ones(()))
            askers.clear()
            wait_until(lambda: askers)
            go_on()
            job.heartbeat()
            graph.capture_end()
        job.step()
    assert [step.step for step in job.run.steps()] == [0, 1]
    assert streams.IN_A_GRAPH in job.notes


def test_pinned_memory_is_let_go_only_where_a_copy_may_begin(gpu):
    stream = streams.current(-1)
    downloads = [streams.Download(torch.ones(3), stream)]
    elsewhere = threading.Thread(target=downloads.clear)
    elsewhere.start()
    elsewhere.join()
    assert [tensor.tolist() for tensor in streams._to_free] == [[1, 1, 1]]
    kept = streams.Download(torch.zeros(3), stream)
    assert not streams._to_free and kept.ready()


def test_each_stream_reads_by_itself_and_a_block_waits_for_all(gpu):
    probe, recorder = make_probe("device")
    block = StepBlock("train", 0, 0, frozenset())
    tensors = [torch.randn(10) for _ in range(3 * device_statistics.MAX_READERS_BY_STREAM)]
    releases = []
    for number, tensor in enumerate(tensors):
        with gpu.stream(gpu.Stream()):
            releases.append(stall(gpu))
            probe.measure(block, number, tensor)
        assert len(probe._device._readers_by_stream) == min(
            number + 1, device_statistics.MAX_READERS_BY_STREAM
        )
    recorder.before_publish[0](block)
    for go_on in releases:
        assert not block.ready()
        go_on()
    assert block.ready()
    for tensor, row in zip(tensors, block.finish()[0], strict=True):
        assert_statistics(named(row), tensor.numpy())


def test_a_heartbeat_says_where_the_device_is_and_not_where_the_host_has_run_to(watch, gpu):
    releases = []
    with watch(NO_WAIT) as job:
        job.step()
        job.step(before_backward=lambda: releases.append(stall(gpu)))
        job.step()
        beat = job.heartbeat()
        assert (beat.step, beat.phase, beat.cpu) == (1, "forward", 0)
        releases[0]()
        beat = job.heartbeat()
        assert (beat.step, beat.phase) == (3, "input")


def test_a_graph_that_the_device_has_run_is_progress(watch, gpu, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(heartbeat, "monotonic", lambda: now)

    def idle_a_second_later():
        nonlocal now
        now += 1
        return job.heartbeat().idle

    with watch() as job:
        job.step()
        graph = gpu.CUDAGraph()
        for _ in range(5):
            graph.replay()
            assert idle_a_second_later() <= 1
        go_on = stall(gpu)
        graph.replay()
        assert [idle_a_second_later() for _ in range(5)][-1] >= 5
        go_on()
        assert idle_a_second_later() <= 1


@pytest.fixture
def single_reads(monkeypatch):
    """The parameters whose local gradient has had a launch of its own."""
    paths = []
    original = Gradients._read_local

    def record(self, block, parameter, tensor):
        paths.append(parameter.path)
        return original(self, block, parameter, tensor)

    monkeypatch.setattr(Gradients, "_read_local", record)
    return paths


def local_gradients_of(step):
    return [name.partition("/")[2] for name in step.select("local_gradients/*").names]


def test_local_gradients_are_read_together_and_in_their_order(watch, single_reads):
    with watch() as job:
        job.step()
    [step] = job.run.steps()
    assert single_reads == []
    assert local_gradients_of(step) == ["2.bias", "2.weight", "0.bias", "0.weight"]
    for name, parameter in job.model.named_parameters():
        for collection in "local_gradients", "gradients":
            assert_statistics(step[f"{collection}/{name}"], parameter.grad.numpy())


def test_one_that_another_hook_may_change_does_not_wait(watch, single_reads):
    def zero(bias):
        bias.grad.zero_()

    with watch() as job:
        job.step()
        job.model[0].bias.register_post_accumulate_grad_hook(zero)
        job.step()
    step = list(job.run.steps())[1]
    assert single_reads == ["0.bias"] and step["local_gradients/0.bias"].l1 > 0
    assert local_gradients_of(step) == ["2.bias", "2.weight", "0.bias", "0.weight"]


def test_one_that_has_changed_unannounced_is_left_out_and_none_waits_again(watch):
    def zero_the_last_layers(gradient):
        job.model[2].weight.grad.zero_()

    with watch() as job:
        job.model[0].bias.register_hook(zero_the_last_layers)
        job.step()
        job.step()
    first, second = job.run.steps()
    assert "local_gradients/2.weight" not in first and second["local_gradients/2.weight"].l1 > 0


@pytest.mark.parametrize("in_place", [False, True])
def test_under_ddp_they_are_read_before_the_exchange(watch, single_reads, tmp_path, in_place):
    def triple(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer().mul_(3))
        return future

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with watch() as job:
            net = job.model
            job.model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=in_place)
            job.model.register_comm_hook(None, triple)
            job.step()
    finally:
        torch.distributed.destroy_process_group()
    [step] = job.run.steps()
    assert len(single_reads) == 4 * in_place
    assert_statistics(step["local_gradients/0.weight"], net[0].weight.grad.numpy() / 3)
