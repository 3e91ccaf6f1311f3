"""Reading how long a thread has waited for a processor."""

import threading

import pytest

from smdebug_stream.rank.step import process_stats
from smdebug_stream.rank.step.process_stats import Descheduling


@pytest.fixture
def schedstat(tmp_path, monkeypatch):
    file = tmp_path / "schedstat"
    monkeypatch.setattr(process_stats, "SCHEDSTAT", str(file))
    return file


def test_it_is_the_growth_of_the_second_number(schedstat):
    schedstat.write_text("7 1000000000 3\n")
    meter = Descheduling()
    assert meter.take() is None
    schedstat.write_text("900 1250000000 4\n")
    assert [meter.take(), meter.take()] == [0.25, 0]


@pytest.mark.parametrize("content", [None, "", "not numbers"])
def test_it_is_unknown_where_the_system_does_not_say(schedstat, content):
    if content is not None:
        schedstat.write_text(content)
    meter = Descheduling()
    assert [meter.take(), meter.take()] == [None, None]


def test_another_thread_takes_over_from_one_that_has_ended():
    meter = Descheduling()
    thread = threading.Thread(target=meter.take)
    thread.start()
    thread.join()
    meter.take()
    assert meter.take() >= 0
