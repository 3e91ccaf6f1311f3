"""A rank's exception is in its events however the script leaves, unless training went on."""

from support import python, run_job

import smdebug_stream as ss


def test_each_way_of_leaving_after_an_exception(tmp_path):
    result = run_job(tmp_path / "run", python("raising.py"))
    assert result.stdout.split() == "1 1 1 1 0 0 0 4 -9".split()
    run = ss.open_run(tmp_path / "run")
    exits = [event.data for event in sorted(run.events("exit"), key=lambda event: event.rank)]
    assert [data.get("error", data["how"]) for data in exits] == [
        *["KeyError: 'label'"] * 6,
        "finished",
        "SystemExit: 4",
        "vanished",
    ]
    assert {data["line"].partition(" in ")[2] for data in exits[:6]} == {"fail"}
    assert exits[7]["line"].endswith("in survived_then_exit")
    at_once = {event.rank: event.data for event in run.events("raised")}
    assert (at_once[6]["how"], at_once[8]["how"]) == ("caught", "exception")
    assert at_once[8]["line"].endswith("in fail")
    assert run.events("fault") == []
