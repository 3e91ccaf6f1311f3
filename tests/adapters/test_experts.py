"""Real mixtures of experts: the tokens that are counted, and a router's collapse."""

import pytest
import torch
from support import alarms
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = 16


class Mixture(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.loads = habit, []
        self.router = nn.Linear(8, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        scores = self.router(x) + 20 * (torch.arange(4) == 2) * (self.habit == "favours one")
        weight, choice = scores.softmax(1).max(1)
        if self.habit == "dense":
            shares = (scores - scores.max(1, keepdim=True).values).softmax(1)
            return sum(shares[:, [i]] * expert(x) for i, expert in enumerate(self.experts))
        self.loads.append(choice.bincount(minlength=4).tolist())
        mixed = torch.zeros_like(x)
        for number in choice.unique().tolist():
            [own] = (choice == number).nonzero(as_tuple=True)
            mixed = mixed.index_add(0, own, weight[own, None] * self.experts[number](x[own]))
        return mixed


class Stacked(nn.Module):
    """Its experts are one weight, so no module is given their tokens."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.loads = habit, []
        self.w_gate = nn.Parameter(torch.randn(8, 4) / 8)
        self.matrices = nn.Parameter(torch.randn(4, 8, 8) / 8)
        self.other = nn.LazyLinear(4) if habit == "other choices" else None

    def forward(self, x):
        if self.habit == "checkpoint":
            return checkpoint(self.mix, x, use_reentrant=False)
        with torch.autocast("cpu", enabled=self.habit == "autocast"):
            return self.mix(x)

    def mix(self, x):
        shares = (x @ self.w_gate + 20 * (torch.arange(4) == 2) * ("one" in self.habit)).softmax(1)
        weights, choices = shares.topk(2)
        if "max" in self.habit:
            weights, choices = shares.max(1, keepdim=True)
        if self.habit == "biased":
            choices = (shares + torch.arange(4) / 8).topk(2).indices
            weights = shares.gather(1, choices)
        self.loads.append(choices.flatten().bincount(minlength=4).tolist())
        mixed = torch.einsum("td,tkdh,tk->th", x, self.matrices[choices], weights)
        return mixed + self.other(mixed).topk(1).values if self.other else mixed


class Masked(Mixture):
    """Each expert runs on all tokens, and counts only where it was chosen."""

    def forward(self, x):
        weights, choices = self.router(x[None]).topk(2)
        self.loads.append(choices.flatten().bincount(minlength=4).tolist())
        shares = x.new_zeros(len(x), 4).scatter(1, choices[0], weights[0].softmax(1))
        return sum(shares[:, [i]] * expert(x) for i, expert in enumerate(self.experts))


def stacked_experts(habit):
    return experts(habit, Stacked)


def experts(habit, kind=Mixture):
    model = nn.Sequential(nn.Linear(8, 8), kind(habit))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(64):
        optimizer.zero_grad()
        x = torch.randn(32, 8)
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
    return model[1].loads


@pytest.mark.parametrize(
    ("loop", "habit", "rule", "words"),
    [
        (experts, "favours one", "expert_collapse", "expert 2 gets 100%"),
        (experts, "balanced", None, ""),
        (stacked_experts, "max favours one", "expert_collapse", "expert 2 gets 100%"),
        (stacked_experts, "top 2", None, ""),
    ],
)
def test_a_collapse_is_named_and_a_balance_is_not(trained, loop, habit, rule, words):
    run, _ = trained(loop, habit)
    found = alarms(run)
    assert [alert.rule for alert in found] == [rule] * bool(rule)
    assert all(words in alert.message for alert in found)


def stored_loads(run, pattern):
    steps = (step.select(pattern) for step in run.steps())
    return [routing.mean[0].tolist() for routing in steps if routing.names.size]


def test_each_experts_tokens_are_stored_also_in_a_rotation(trained):
    run, loads = trained(experts, "balanced", config="[capture]\nbudget = 0.0001")
    assert max(step.outputs_every[0] for step in run.steps()) > 1
    assert stored_loads(run, "routing/*") == loads


@pytest.mark.parametrize("habit", ["top 2", "max", "biased", "autocast", "masked", "other choices"])
def test_a_routers_choices_are_counted_where_no_expert_is_given_its_own_tokens(trained, habit):
    kind, budget = Masked if habit == "masked" else Stacked, "[capture]\nbudget = 0.0001"
    torch.manual_seed(0)
    unwatched = experts(habit, kind)
    run, loads = trained(experts, habit, kind, config=budget)
    assert stored_loads(run, "routing/*") == loads == unwatched


def test_a_checkpoint_is_not_made_to_run_for_a_routers_choices(trained):
    torch.manual_seed(0)
    unwatched = stacked_experts("checkpoint")
    run, loads = trained(stacked_experts, "checkpoint")
    assert loads == unwatched and not run.tensor_names("routing/*")


def test_experts_that_all_run_on_every_token_are_not_called_balanced(trained):
    run, _ = trained(experts, "dense")
    assert not run.tensor_names("routing/*")


def test_the_tokens_of_a_mixture_from_transformers_are_its_routers_choices(trained):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=WORDS, num_local_experts=4, **sizes, **heads)

    def loop():
        model, loads = MixtralForCausalLM(config), []
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            text = torch.randint(WORDS, (4, 8))
            output = model(input_ids=text, labels=text, output_router_logits=True)
            choices = output.router_logits[0].topk(2).indices
            loads.append(choices.flatten().bincount(minlength=4).tolist())
            optimizer.zero_grad()
            output.loss.backward()
            optimizer.step()
        return loads

    run, loads = trained(loop)
    assert stored_loads(run, "routing/model.layers.0.mlp.*") == loads
