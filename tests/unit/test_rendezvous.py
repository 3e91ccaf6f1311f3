"""A follower finds its job's bus, also after that has moved."""

import socket

from support import wait_until

from smdebug_stream.launcher.discovery import rendezvous
from smdebug_stream.launcher.discovery.placement import TaskPlacement
from smdebug_stream.protocol.link import TOKEN, Link
from smdebug_stream.store.files.storage import storage_at
from smdebug_stream.store.write.lease import LeaseRecord


def test_an_address_that_never_answers_does_not_delay_the_search(bus, tmp_path, monkeypatch):
    running = bus()
    monkeypatch.setattr(rendezvous, "ANSWER_SECONDS", 600)
    monkeypatch.setenv(TOKEN, running.link.token)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lost = f"127.0.0.1:{silent.getsockname()[1]}"
        link = Link(address=lost, token=running.link.token, file=str(tmp_path / "link.json"))
        records = [LeaseRecord(number=0, holder="same", addresses=(lost,))]
        monkeypatch.setattr(rendezvous, "latest_record", lambda storage: records[-1])
        finder = rendezvous.BusFinder(link, TaskPlacement(), storage_at(str(tmp_path)), records[0])
        with silent.accept()[0]:
            records.append(LeaseRecord(number=1, holder="same", addresses=(running.link.address,)))
            wait_until(lambda: not finder.trouble)
            finder.leave()
    assert link.latest().address == running.link.address
