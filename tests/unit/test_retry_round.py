"""How a job's tasks agree on whether to start it again, with the bus's clock turned by hand."""

import pytest
from msgspec.structs import replace

from smdebug_stream.bus.control import retry_round
from smdebug_stream.bus.lifecycle import SILENT_TICKS
from smdebug_stream.bus.merge.machine import Merge
from smdebug_stream.protocol.messages import Identity, ReportVerdict, TaskReport

RETRY = ReportVerdict(cause="storage", lines=["a stale handle"])


class Tasks:
    def __init__(self, names="ab", expected=2):
        self.merge, self.step, self.has_ranks = Merge(), 0, False
        self.restart_the_bus()
        self.reports = {name: TaskReport(task=name, host=name, tasks=expected) for name in names}
        self.wait(1)

    def restart_the_bus(self):
        self.round = retry_round.RetryRound(
            lambda: (self.merge.attempt, self.step),
            lambda: self.has_ranks,
            self.merge.begin_attempt,
        )

    def tell(self, name, **changes):
        self.reports[name] = replace(self.reports[name], **changes)
        self.round.hear(self.reports[name])

    def end(self, names, failed=True, **changes):
        for name in names:
            self.tell(name, state="ready", failed=failed, **changes)

    def wait(self, seconds, training=False):
        for _ in range(seconds):
            self.step += training
            for report in self.reports.values():
                self.round.hear(report)
            self.round.tick()
        return self.round.status

    def judge(self, verdict=RETRY):
        assert self.round.status.stage == "judging"
        self.round.judge(verdict)
        return self.round.status


def test_all_start_again_after_a_pause_even_if_one_succeeded():
    tasks = Tasks()
    tasks.end("a", failed=False)
    assert tasks.wait(30).stage == "running"
    tasks.end("b")
    tasks.wait(1)
    assert tasks.judge().verdict == RETRY.lines
    assert tasks.wait(retry_round.PAUSE_TICKS - 1).stage == "pausing"
    status = tasks.wait(5)  # the old launch's reports go on, and change nothing
    assert (status.retry, status.attempt, status.stage) == (1, 1, "running")
    assert tasks.merge.attempt == 1


def test_a_job_that_succeeds_is_not_judged():
    tasks = Tasks()
    tasks.end("ab", failed=False)
    assert tasks.wait(1).stage == "over"


def test_the_verdict_waits_for_what_a_task_has_yet_to_send():
    tasks = Tasks()
    tasks.end("a")
    tasks.tell("b", state="draining", failed=True)
    assert tasks.wait(30).stage == "failed"


def test_a_command_that_waits_for_the_failed_one_is_ended_and_the_launch_judged_again():
    tasks = Tasks()
    tasks.end("b")
    assert tasks.wait(retry_round.GATHER_TICKS - 1).stage == "failed"
    tasks.wait(1)
    assert tasks.judge().stage == "ending"
    tasks.end("a")
    tasks.wait(1)
    assert tasks.judge().stage == "pausing"


def test_a_command_that_does_not_end_is_not_waited_for_without_end():
    tasks = Tasks()
    tasks.end("b")
    tasks.wait(retry_round.GATHER_TICKS)
    tasks.judge()
    tasks.wait(retry_round.ENDING_TICKS)
    assert tasks.judge().objection == "the command on a does not end"


@pytest.mark.parametrize(
    ("case", "objection"),
    [
        ("fix", "triage says fix"),
        ("training", "still training on a"),
        ("saving", "may be saving its work"),
        ("silent", "`run` on a went silent"),
        ("absent", "only 2 of the job's 3 tasks"),
    ],
)
def test_a_running_command_is_left_alone_unless_all_can_start_again(case, objection):
    tasks = Tasks(expected=3 if case == "absent" else 2)
    tasks.tell("a", signalled=case == "saving")
    if case == "silent":
        del tasks.reports["a"]
    tasks.end("b")
    tasks.wait(retry_round.TRAINING_TICKS, training=case == "training")
    status = tasks.judge(ReportVerdict(objection=objection) if case == "fix" else RETRY)
    assert status.stage == "over" and objection in status.objection


def test_no_launch_begins_beside_a_rank_that_no_task_knows_of():
    tasks = Tasks("a", expected=1)
    tasks.has_ranks = True
    tasks.end("a")
    tasks.wait(retry_round.GATHER_TICKS)
    assert tasks.judge().objection == "ranks are still running"


@pytest.mark.parametrize(("cause", "stage"), [("preempted", "over"), ("storage", "pausing")])
def test_a_signal_to_one_task_forbids_a_retry_only_if_it_ended_the_job(cause, stage):
    tasks = Tasks()
    tasks.end("a")
    tasks.end("b", signalled=True)
    tasks.wait(1)
    assert tasks.judge(ReportVerdict(cause=cause)).stage == stage


@pytest.mark.parametrize("how", ["objects", "is killed"])
def test_a_task_that_leaves_during_the_pause_keeps_all_from_starting(how):
    tasks = Tasks()
    tasks.end("ab")
    tasks.wait(1)
    tasks.judge()
    if how == "objects":
        tasks.tell("b", objection="SIGTERM")
    else:
        del tasks.reports["b"]
    status = tasks.wait(SILENT_TICKS)
    assert (status.retry, status.stage) == (0, "over") and status.objection


def test_a_restarted_bus_tells_a_task_to_start_if_another_has():
    tasks = Tasks()
    tasks.end("b")
    tasks.restart_the_bus()
    tasks.tell("a", retry=1, attempt=4)
    status = tasks.wait(1)
    assert (status.retry, status.attempt, status.stage) == (1, 4, "running")


def test_a_later_job_on_the_same_bus_is_one_new_attempt():
    tasks = Tasks()
    tasks.end("ab", objection="no retries")
    tasks.reports = {name: TaskReport(task=name, host=name, tasks=2) for name in "cd"}
    status = tasks.wait(SILENT_TICKS + 1)
    assert (status.attempt, status.stage, status.objection) == (1, "running", "")


def test_a_task_that_starts_after_another_has_failed_is_of_the_same_launch():
    tasks = Tasks("a")
    tasks.end("a")
    tasks.wait(retry_round.GATHER_TICKS)
    tasks.judge()
    tasks.reports["b"] = TaskReport(task="b", host="b", tasks=2)
    assert tasks.wait(1).attempt == 0


def test_an_attempt_without_ranks_keeps_its_number_in_a_restored_merge():
    merge = Merge()
    merge.begin_attempt(1)
    merge.begin_attempt(1)
    restored = Merge(merge.delta(known=0).applied_to(None))
    ranks = [Identity(incarnation=f"p{rank}", rank=rank, world=2) for rank in range(2)]
    assert [restored.join(who)[0].attempt for who in ranks] == [1, 1]
