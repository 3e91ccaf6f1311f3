"""Which rules share a worker, and so one form of the stream."""

from smdebug_stream.rules import registry
from smdebug_stream.rules.registry import RuleSpec

USERS_RULE = """
import smdebug_stream as ss

class EveryRow(ss.Operator):
    def on_step(self, step):
        pass
"""


def test_no_rule_that_needs_every_row_takes_the_digests_from_the_default_rules():
    defaults = [name for name, rule in registry.installed().items() if rule.on_by_default]
    specs = [RuleSpec(name) for name in ("all_zero", *defaults, "tensor_variance")]
    workers = registry.rule_workers([*specs, RuleSpec("every_row", {}, "mine.py", USERS_RULE)])
    found = [
        ([spec.name for spec in own], registry.take_digests(spec.rule_class() for spec in own))
        for own in workers.values()
    ]
    assert found == [
        (["all_zero", "tensor_variance"], False),
        (defaults, True),
        (["every_row"], False),
    ]
    assert list(map(registry.is_built_in, workers)) == [True, True, False]
