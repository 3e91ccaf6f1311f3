"""Which checkpoints are sound, in made-up runs that the real rules have judged."""

import socket

import numpy as np
import pytest
from made_runs import event, store

import smdebug_stream as ss
from smdebug_stream.protocol.checkpoints import stamp_of
from smdebug_stream.testing import make_step
from smdebug_stream.views.triage.checkpoints import describe, last_sound, survey
from smdebug_stream.views.triage.harm import find_harm
from smdebug_stream.views.triage.saved_files import Moment


class Job:
    """Two ranks whose one weight counts the updates that it has had."""

    def __init__(self, host="another host"):
        self.items, self.attempt, self.host = [], -1, host
        self.start()

    def start(self, weight=1.0):
        self.attempt += 1
        self.step, self.weight = 0, weight
        self.items += [event("join", n, self.attempt, world=2, host=self.host) for n in (0, 1)]

    def train(self, steps, loss=1.0, apart=0.0):
        for _ in range(steps):
            tensors = {
                "weights/w": [self.weight, self.weight + apart],
                "losses/loss": [loss * (1 + self.step % 3 / 100), 1.0],
            }
            info = {"weights/w": {"requires_grad": True, "optimized": True}}
            self.items.append(make_step(self.step, tensors, attempt=self.attempt, info=info))
            self.step += 1
            self.weight += 1 if np.isfinite(loss) else np.nan
        return self

    def save(self, path, state="ended", rank=0, **more):
        save = {"number": len(self.items), "path": str(path), "steps": self.step, "state": state}
        save |= {"is_local": True, "stamp": stamp_of(str(path))} | more
        self.items.append(event("checkpoint", rank, self.attempt, saves=[save]))
        return self

    def end(self, how="finished"):
        self.items += [event("exit", rank, self.attempt, how=how) for rank in (0, 1)]
        return self

    def run(self, folder, **options):
        return ss.open_run(store(folder / "run", self.items, **options))

    def told(self, folder, how="finished"):
        return describe(self.end(how).run(folder))


def test_those_after_a_nan_are_spoilt(tmp_path):
    job = Job().train(5).save("/c/a").train(5).save("/c/b").train(1, loss=np.nan).save("/c/c")
    for name in "defg":
        job.train(1).save(f"/c/{name}")
    run = job.end().run(tmp_path)
    assert describe(run) == [
        "The last sound checkpoint is /c/b, saved at step 9.",
        "Spoilt, because of the non_finite alert at step 10: /c/c, saved at step 10;"
        " /c/d, saved at step 11; /c/e, saved at step 12; and 2 more.",
    ]
    between = survey(run).between(Moment(0, 9), Moment(0, 11))
    assert [each.name for each in between] == ["/c/b", "/c/c", "/c/d"]


@pytest.mark.parametrize("fault", ["nan", "divergence"])
def test_bad_weights_spoil_what_was_saved_just_before_they_were_read(tmp_path, fault):
    job = Job().train(5).save("/c/a").train(5).save("/c/b")
    job.train(3, apart=np.nan if fault == "nan" else 0.5)
    assert last_sound(survey(job.end().run(tmp_path))).name == "/c/a"


@pytest.mark.parametrize(
    ("high", "usual", "level"), [(1, 70, "sound"), (30, 0, "spoilt"), (3, 0, "doubtful")]
)
def test_a_loss_spike_spoils_only_if_it_stays(tmp_path, high, usual, level):
    job = Job().train(40).save("/c/a").train(high, loss=50).save("/c/b").train(usual)
    run = job.end().run(tmp_path)
    assert run.alerts()[0].rule == "loss_spike"
    assert [each.level for each in survey(run).checkpoints.values()] == ["sound", level]


def test_one_from_before_the_script_repaired_its_weights_is_not_sound(tmp_path):
    job = Job().train(5).save("/c/a").train(2, loss=np.nan).save("/c/b")
    job.weight = 6.0
    found = survey(job.train(25).save("/c/c").end().run(tmp_path))
    assert [each.level for each in found.checkpoints.values()] == ["sound", "doubtful", "sound"]


@pytest.mark.parametrize(
    "fields",
    [
        {"rule": "straggler"},
        {"rule": "rank_lost", "severity": "critical"},
        {"rule": "non_finite", "severity": "warning"},
        {"rule": "loss_spike", "mode": "eval"},
        {"rule": "step_mismatch", "key": "stopped"},
    ],
)
def test_other_alerts_harm_no_weights(fields):
    assert not list(find_harm([ss.Alert(time=0, message="", step=5, **fields)], {0: 100}))


@pytest.mark.parametrize(
    ("weight", "level", "last"),
    [(41.0, "sound", "/c/new"), (61.0, "spoilt", "/c/a"), (0.25, "doubtful", "/c/a")],
)
def test_an_attempt_is_as_sound_as_what_it_resumed_from(tmp_path, weight, level, last):
    job = Job().train(40).save("/c/a").train(20, loss=50).save("/c/b").train(5, loss=50).end()
    job.start(weight)
    found = survey(job.train(2).save("/c/new").end().run(tmp_path))
    assert [each.level for each in found.checkpoints.values()] == ["sound", "spoilt", level]
    assert last_sound(found).name == last


def test_a_path_holds_only_its_last_save(tmp_path):
    job = Job().train(5).save("/c/last").train(1, loss=np.nan).save("/c/last")
    assert job.told(tmp_path) == [
        "None of the checkpoints that were seen is known to be sound and still there.",
        "/c/last, saved at step 4, was the last good one, but the save at step 5 overwrote it.",
        "Spoilt, because of the non_finite alert at step 5: /c/last, saved at step 5.",
    ]


@pytest.mark.parametrize("state", ["failed", "began"])
@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_save_that_did_not_end_may_have_left_the_old_file(tmp_path, state, is_damaged):
    path = tmp_path / "last.pt"
    path.write_text("whole")
    job = Job().train(5).save(path).train(5)
    if is_damaged:
        path.write_text("cut")
    *first, last = job.save(path, state).told(tmp_path)
    assert last.startswith(f"The save of {path} at step 9 ")
    if is_damaged:
        assert "the last good one, but the save at step 9" in first[1]
    else:
        assert first == [f"The last sound checkpoint is {path}, saved at step 4."]


def test_files_of_one_step_are_one_checkpoint_which_needs_every_rank(tmp_path):
    job = Job()
    for folder in "ab":
        job.train(5).save(f"/c/{folder}/0.pt").save(f"/c/{folder}/1.pt", rank=1)
    job.train(5).save("/c/c/0.pt").save("/c/c/1.pt", "failed", rank=1).train(5).save("/c/d/0.pt")
    assert job.told(tmp_path, "vanished") == [
        "The last sound checkpoint is /c/b/ (0.pt, 1.pt), saved at step 9.",
        "The save of /c/c/1.pt at step 14 failed.",
        "Not known to be sound, as rank 1 saved no part this time: /c/d/0.pt, saved at step 19.",
    ]


def test_a_folder_that_one_rank_renames_takes_all_ranks_files(tmp_path):
    job = Job().train(5).save("/c/5/0.pt", renamed=["/c/tmp", "/c/5"]).save("/c/tmp/1.pt", rank=1)
    assert last_sound(survey(job.end().run(tmp_path))).paths == ("/c/5/0.pt", "/c/5/1.pt")


def test_an_optimizer_is_no_checkpoint_without_its_weights(tmp_path):
    job = Job().train(5).save("/c/model").save("/c/adam-5", contents="optimizer")
    job.train(1, loss=np.nan).save("/c/model").train(1).save("/c/adam-7", contents="optimizer")
    found = survey(job.end().run(tmp_path))
    assert [each.fate for each in found.checkpoints] == ["overwritten", "kept"]


@pytest.mark.parametrize(
    ("host", "is_shared", "fates"),
    [
        (socket.gethostname(), False, ["deleted", "deleted", "changed"]),
        ("another host", True, ["kept", "deleted", "changed"]),
        ("another host", False, ["kept", "kept", "kept"]),
    ],
)
def test_the_disk_is_believed_only_if_it_is_the_jobs(tmp_path, host, is_shared, fates):
    job = Job(host)
    for name in "abc":
        (tmp_path / name).write_text("weights")
        job.train(2).save(tmp_path / name)
    for name in "b" if is_shared else "ab":
        (tmp_path / name).unlink()
    (tmp_path / "c").write_text("other weights")
    assert [each.fate for each in survey(job.end().run(tmp_path)).checkpoints] == fates


def test_nothing_is_sound_whose_steps_were_not_seen(tmp_path):
    job = Job().train(5).save("/c/a\nb").save("/c/later", steps=50)
    assert describe(job.run(tmp_path, finish=False)) == [
        "The last sound checkpoint is /c/a\\nb, saved at step 4.",
        "Not known to be sound, as the steps before were not checked: /c/later, saved at step 49.",
        "Not all of the job was seen, so there may have been later saves.",
    ]


def test_none_seen_is_not_called_none_saved(tmp_path):
    assert Job().train(5).told(tmp_path / "healthy") == []
    [sentence] = Job().train(5, loss=np.nan).told(tmp_path / "harmed")
    assert sentence.startswith("No checkpoint was seen, but")
