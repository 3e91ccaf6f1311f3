"""Messages' two dialects of JSON, and how far the bus reads ahead of a connection."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_stream.events.records import Event
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.messages import StepHead
from smdebug_stream.protocol.wire import Kind, Packet, WireError

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
STEP = {"mode": "train", "step": 3, "start": 1.0, "duration": 0.5, "phases": [0.1] * 5}


@given(VALUES | st.sampled_from([math.nan, -math.inf, "\ud800", 2**70, -0.0]))
def test_any_value_is_read_as_the_standard_library_reads_it(value):
    sent = Event(kind="note", time=1.0, data={"value": value})
    read = wire.decode(wire.encode(Kind.EVENT, sent)).read(Event)
    assert repr(read.data["value"]) == repr(json.loads(json.dumps(value)))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "malformed"),
        ("[" * 100_000, "malformed"),
        ("[]", "must be an object"),
        (json.dumps(STEP | {"start": math.nan}), r"\$\.start"),
        (json.dumps(STEP | {"step": -1}), r"\$\.step"),
        (json.dumps(STEP).replace("0.5", "1e999"), r"\$\.duration"),
    ],
    ids=range(6),
)
def test_a_wrong_message_is_refused_in_either_dialect(text, problem):
    with pytest.raises(WireError, match=problem):
        Packet(Kind.STEP, 0, text.encode(), b"").read(StepHead)
