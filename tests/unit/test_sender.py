"""How often the sender's thread wakes while a device is behind."""

import time
import types

import pytest

from smdebug_stream.protocol.link import NOWHERE, Link
from smdebug_stream.protocol.messages import Identity
from smdebug_stream.rank.transport import sender


@pytest.mark.parametrize(("behind", "wakes"), [(0.005, 1), (0.03, 3), (1.0, 23)])
def test_it_backs_off_while_a_job_is_not_ready(monkeypatch, tmp_path, behind, wakes):
    """It asks after 10, 20, 40 and 80 ms, and then every 50 ms."""
    pauses, built = [], []
    clock = types.SimpleNamespace(monotonic=lambda: sum(pauses), sleep=time.sleep)
    monkeypatch.setattr(sender, "time", clock)
    monkeypatch.setattr(sender, "wait_for", lambda _, __, timeout: pauses.append(timeout))
    monkeypatch.setattr(sender.Sender, "_run", lambda _: None)
    monkeypatch.setattr(sender.Uplink, "start_connecting", lambda *_: None)
    link = Link(address=NOWHERE, token="", spool=str(tmp_path / "spool"))
    own = sender.Sender(link, Identity(incarnation="a", rank=0, world=1))

    own.put_later(lambda: built.append(len(pauses)) or (), lambda: sum(pauses) >= behind)
    while not built:
        own._poll(sum(pauses))
    own._release()
    assert built == [wakes]
