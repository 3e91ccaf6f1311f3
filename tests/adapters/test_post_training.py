"""Real loops with copies of the model, micro-batches, scalers and loader workers."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from stand_in_gpu import stand_in_gpu
from support import alarms
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

WORDS = 16


def regressor():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def error_of(model):
    x = torch.randn(32, 8)
    return (model(x) - x.flip(1)).square().mean()


def micro_batches(habit):
    model = regressor()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(16):
        optimizer.zero_grad()
        kept = []
        for number in range(3):
            is_dropped = habit == "drops one now and then" and step % 4 == 0 and number == 1
            if is_dropped or habit not in ("accumulates", "drops one now and then"):
                optimizer.zero_grad(set_to_none=habit != "zeroes each time")
            x = torch.randn(32, 8, requires_grad=habit == "adversarial inputs")
            (model(x) - x.detach()).square().mean().backward(retain_graph=habit == "keeps graphs")
            kept.append([each.grad.clone() for each in model.parameters()])
        if habit == "adds them up by hand":
            for parameter, *parts in zip(model.parameters(), *kept, strict=True):
                parameter.grad = sum(parts)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return list(model.parameters())


def one_pass(habit):
    model = regressor()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(40):
        optimizer.zero_grad()
        error_of(model).backward()
        if habit == "holds the last layer back":
            model[-1].zero_grad()
        elif habit != "skips its first steps" or step < 5:
            optimizer.zero_grad(set_to_none=habit == "clears too soon")
        optimizer.step()
    return list(model.parameters())


def scaled(habit):
    model = regressor()
    optimizer = torch.optim.Adam(model.parameters(), fused=habit == "fused, clips too soon")
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(8):
        optimizer.zero_grad()
        scaler.scale(error_of(model)).backward()
        if habit.startswith("unscales first"):
            scaler.unscale_(optimizer)
        limits = {"scales its limit": 0.05 * scaler.get_scale(), "only measures": math.inf}
        limit = limits.get(habit.partition(",")[0], 0.001)
        if "by value" in habit:
            nn.utils.clip_grad_value_(model.parameters(), limit)
        elif "by hand" in habit:
            gradients = [each.grad for each in model.parameters()]
            norm = torch.cat([each.flatten() for each in gradients]).norm()
            for gradient in gradients:
                gradient.data *= min(limit / norm, 1)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def with_a_copy(habit):
    model = regressor()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    other = copy.deepcopy(model).requires_grad_(False)
    other = other.bfloat16() if "bf16" in habit else other
    first = copy.deepcopy(other.state_dict())
    for step in range(70):
        is_due = step % (40 if habit == "seldom refreshed" else 3) == 0
        if is_due and "refreshed" in habit and not (habit == "refreshed at first" and step > 25):
            other.load_state_dict(first if habit == "refreshed wrongly" else model.state_dict())
        for mean, weight in zip(other.parameters(), model.parameters(), strict=True):
            if "average" in habit:
                rate = 1e-3 * max(1 - step / 20, 0) ** 30 if "fading" in habit else 1e-3
                mean.lerp_(weight.detach().to(mean.dtype), rate)
            elif habit == "sum":
                mean.data.mul_(0.999).add_(weight.data, alpha=0.9)
        other(torch.randn(4, 8, dtype=next(other.parameters()).dtype))
        optimizer.zero_grad()
        error_of(model).backward()
        optimizer.step()
    return [*model.parameters(), *other.parameters()]


def preferences(habit):
    model = regressor()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    reference = model if "itself" in habit else copy.deepcopy(model).requires_grad_(False)
    if "shares" in habit:
        reference.load_state_dict(model.state_dict(), assign=True)
    for _ in range(30):
        x = torch.randn(16, 8)
        with torch.no_grad():
            anchor = reference(x)
        margin = (model(x) - anchor)[:, :2].diff()
        loss = (margin - 5).square() if "IPO" in habit else -F.logsigmoid(margin)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()


class TokenAutoencoder(nn.Sequential):
    pass


def language_model(habit):
    kind = TokenAutoencoder if habit == "autoencoder" else nn.Sequential
    model = kind(nn.Embedding(WORDS, 32), nn.Linear(32, WORDS))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        text = (torch.randint(WORDS, (8, 1)) + torch.arange(13)) % WORDS
        given, labels = text[:, :-1], text[:, 1:] if habit == "easy data" else text[:, :-1]
        optimizer.zero_grad()
        F.cross_entropy(model(given).transpose(1, 2), labels).backward()
        optimizer.step()
    return list(model.parameters())


class Stream(IterableDataset):
    def __init__(self, habit):
        self.habit = habit

    def __iter__(self):
        worker = get_worker_info().id
        seeded = torch.Generator().manual_seed(worker if self.habit == "split" else 0)
        for number in range(24):
            x = torch.ones(8) if self.habit == "made up" else torch.randn(8, generator=seeded)
            yield x, f"{worker} {number}" if self.habit == "unlike texts" else "text"


def workers(habit):
    model = regressor()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(Stream(habit), 4, num_workers=2)
    if habit == "repeating sampler":
        batches = [range(4 * (i // 2), 4 * (i // 2) + 4) for i in range(12)]
        data = [(x, "text") for x in torch.randn(24, 8)]
        loader = DataLoader(data, batch_sampler=list(map(list, batches)), num_workers=2)
    for x, _ in loader:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("loop", "habit", "rule", "words"),
    [
        (micro_batches, "clears each time", "lost_gradients", "2 of 3 micro-batches"),
        (micro_batches, "zeroes each time", "lost_gradients", "2 of 3 micro-batches"),
        (micro_batches, "accumulates", None, ""),
        (micro_batches, "drops one now and then", None, ""),
        (micro_batches, "adversarial inputs", None, ""),
        (micro_batches, "keeps graphs", None, ""),
        (micro_batches, "adds them up by hand", None, ""),
        (one_pass, "clears too soon", "lost_gradients", "all gradients are cleared"),
        (one_pass, "zeroes too soon", "lost_gradients", "all gradients are cleared"),
        (one_pass, "holds the last layer back", None, ""),
        (one_pass, "skips its first steps", None, ""),
        (scaled, "clips too soon", "gradient_clipping", "scale of 65,536"),
        (scaled, "fused, clips too soon", "gradient_clipping", "limit of 0.001"),
        (scaled, "clips too soon, by value", "gradient_clipping", "limit of 0.001"),
        (scaled, "clips too soon, by hand", "gradient_clipping", "limit of 0.001"),
        (scaled, "unscales first", None, ""),
        (scaled, "unscales first, by value", None, ""),
        (scaled, "scales its limit, by hand", None, ""),
        (scaled, "scales its limit", None, ""),
        (scaled, "only measures", None, ""),
        (with_a_copy, "refreshed wrongly", "model_copy", "loads old weights"),
        (with_a_copy, "refreshed at first", "model_copy", "no new weights since step 24"),
        (with_a_copy, "bf16 average", "model_copy", "round away"),
        (with_a_copy, "sum", "model_copy", "has run away"),
        (with_a_copy, "frozen", None, ""),
        (with_a_copy, "refreshed", None, ""),
        (with_a_copy, "bf16 refreshed", None, ""),
        (with_a_copy, "seldom refreshed", None, ""),
        (with_a_copy, "average", None, ""),
        (with_a_copy, "fading average", None, ""),
        (preferences, "shares", "model_copy", "Sequential at test_post_training.py"),
        (preferences, "shares, under IPO", "model_copy", "exactly 25.0000"),
        (preferences, "itself", "model_copy", "exactly 0.6931"),
        (preferences, "frozen", None, ""),
        (language_model, "unshifted", "label_leak", "copy its input"),
        (language_model, "easy data", None, ""),
        (language_model, "autoencoder", None, ""),
        (workers, "unsplit", "repeated_data", "workers 0 to 1"),
        (workers, "split", None, ""),
        (workers, "made up", None, ""),
        (workers, "unlike texts", None, ""),
        (workers, "repeating sampler", None, ""),
    ],
)
def test_a_fault_is_named_and_a_habit_is_not(trained, loop, habit, rule, words):
    run, _ = trained(loop, habit)
    found = alarms(run)
    assert [alert.rule for alert in found] == [rule] * bool(rule)
    assert all(words in alert.message for alert in found)


@pytest.mark.parametrize(
    ("loop", "habit", "rule"),
    [
        (micro_batches, "clears each time", "lost_gradients"),
        (one_pass, "zeroes too soon", "lost_gradients"),
        (scaled, "clips too soon, by value", "gradient_clipping"),
        (with_a_copy, "bf16 average", "model_copy"),
        (language_model, "unshifted", "label_leak"),
    ],
)
def test_a_device_is_not_waited_for_and_no_number_changes(trained, loop, habit, rule):
    torch.manual_seed(0)
    unwatched = loop(habit)
    with stand_in_gpu() as gpu:
        run, watched = trained(loop, habit)
    assert [alert.rule for alert in alarms(run)] == [rule] and not gpu.waits
    assert all(map(torch.equal, watched, unwatched))


def generating(how):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=1, n_head=1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        tokens = torch.randint(WORDS, (2, 3))
        model.eval()
        if how == "generate":
            tokens = model.generate(tokens, min_new_tokens=12, max_new_tokens=12, pad_token_id=0)
        with torch.no_grad():
            for _ in range(12 * (how != "generate")):
                following = model(input_ids=tokens[:, -8:]).logits[:, -1:].argmax(-1)
                tokens = torch.cat([tokens, following], 1) if how == "by hand" else tokens
        model.train()
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()


@pytest.mark.parametrize(("how", "batches"), [("generate", 0), ("by hand", 3), ("evaluates", 12)])
def test_generation_is_part_of_the_training_step_and_no_evaluation(trained, how, batches):
    run, _ = trained(generating, how)
    assert len(list(run.steps("eval"))) == 4 * batches
    steps = list(run.steps())
    assert [step["inputs/input_ids"].count[0] for step in steps] == [6 if batches == 12 else 30] * 4
    for step in steps[1:]:
        seconds = step.signals[0].generation_seconds
        assert (seconds > 0) == (how != "evaluates")
        assert seconds <= step.phases["forward"][0] + step.cost[0] + 1e-3
    spans = run.table("spans", ["name"])["name"].to_pylist()
    assert spans.count("generation") == 4 * (how != "evaluates")


def with_batch_norm(spoilt_at):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model.register_buffer("mask", torch.full((4,), -math.inf))
    model.register_buffer("placeholder", torch.tensor(math.nan))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=100)
    for step in range(20):
        if step == spoilt_at:
            model[1].running_var[3] = math.nan
        optimizer.zero_grad()
        error_of(model).backward()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("spoilt_at", [None, 7])
def test_running_statistics_that_are_nan_are_found_though_the_loss_is_finite(trained, spoilt_at):
    run, _ = trained(with_batch_norm, spoilt_at)
    found = [(alert.rule, alert.step, alert.tensor) for alert in alarms(run)]
    assert found == [("non_finite", 7, "buffers/1.running_var")] * bool(spoilt_at)
    assert next(run.steps(steps=16)).signals[0].steps_left == 84
