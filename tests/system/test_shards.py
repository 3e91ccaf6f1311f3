"""Made-up ranks through shards that share the merge actor's process."""

import errno
import socket
import subprocess
import time
from pathlib import Path

import boto3
import numpy as np
import pyarrow.dataset
import pytest
from support import Bus, alarms, assert_stored_once, cli, close_all, wait_until

import smdebug_stream as ss
from benchmarks.simulation import Faults, Ranks
from smdebug_stream.bus import shard_manager
from smdebug_stream.bus.ingest import step_buffer
from smdebug_stream.bus.ingest.shard_service import ShardService
from smdebug_stream.bus.merge import watermark
from smdebug_stream.bus.shard_handles import LOCAL
from smdebug_stream.events.rows import WIDTH
from smdebug_stream.launcher.discovery.listening import ListenSettings
from smdebug_stream.protocol import channel
from smdebug_stream.protocol.messages import Identity, StopJob
from smdebug_stream.rank.transport.sender import event
from smdebug_stream.store import log_files
from smdebug_stream.store.inspection import Inspection
from smdebug_stream.store.write import checkpoints, writer

TIMELESS = ["attempt", "mode", "step", "batch", "rank"]


def train(ranks, steps, nan_at=None):
    for step in steps:
        for number, rank in enumerate(ranks):
            if step % 4 == 3 and number:
                rank.step(step, {"losses/loss": 0.5}, mode="eval")
            loss = np.nan if (step, number) == (nan_at, 2) else 1 + number / 10
            rank.step(step, {"weights/w": [step, 1.0], f"outputs/{number}": 2, "losses/loss": loss})
            rank.step(step, {"scalars/rate": 0.1}, follows=True)


def contents(run):
    def rows(table, columns):
        return sorted(map(str, run.table(table, [*TIMELESS, *columns]).to_pylist()))

    return (
        rows("stats", ["tensor", "mean", "l2", "fingerprint", "order", "late"]),
        rows("steps", ["missing", "late", "world"]),
        [(each.step, each.mode, sorted(each.names), str(each.loss)) for each in run.steps(None)],
        [(each.rule, each.step, each.ranks, each.message) for each in alarms(run)],
    )


def stored_steps(out):
    return len(ss.open_run(out).table("steps"))


def test_with_shards_a_run_holds_what_it_holds_without(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_FLUSH_BYTES", 4000)
    monkeypatch.setattr(checkpoints, "MAX_INLINE_BYTES", 10)
    found = []
    for shards in (1, 3):
        running = bus(tmp_path / str(shards), shards=shards)
        ranks, feed = [running.rank(rank, 4) for rank in range(4)], ss.subscribe(running.out)
        for first in range(0, 20, 5):
            train(ranks, range(first, first + 5), nan_at=9)
            time.sleep(0.4)
        close_all(ranks)
        while_running = contents(ss.open_run(running.out))[:3]
        run = running.finish()
        live = [
            (item.mode, item.step, len(item.ranks)) for item in feed if isinstance(item, ss.Step)
        ]
        found.append((contents(run), live))
        assert while_running == found[-1][0][:3]
        assert (
            cli("replay", run.location, "--json").stdout
            == cli("alerts", run.location, "--json").stdout
        )
        assert any(Path(run.location).glob("stats/*of*")) == (shards > 1)
    assert found[0] == found[1] and found[0][0][3][0][:3] == ("non_finite", 9, (2,))
    files = pyarrow.dataset.dataset(tmp_path / "3" / "stats", format="arrow")
    assert files.count_rows() == len(found[0][0][0]) and any("2of2" in name for name in files.files)
    assert len(list(tmp_path.glob("3/*/checkpoints/*"))) == 1
    assert not list(tmp_path.glob("3/*/log/*"))

    for path in sorted((tmp_path / "3").glob("*/*.2of2.*")):
        path.unlink()
    inspection = Inspection(tmp_path / "3")
    with pytest.warns(UserWarning):
        inspection.check()
    assert any(".2of2." in name for name in inspection.damage.files)


@pytest.mark.parametrize("method", ["collect", "store", "flush"])
def test_a_shard_that_fails_loses_and_repeats_nothing(bus, monkeypatch, method):
    monkeypatch.setattr(writer, "SHARD_FLUSH_BYTES", 1)
    running, work, failures = bus(shards=2), getattr(ShardService, method), []

    async def fail_afterwards(self, *arguments):
        result = await work(self, *arguments)
        if self._writer._shard == 1 and not failures:
            failures.append(method)
            raise RuntimeError
        return result

    ranks = [running.rank(rank, 4) for rank in range(4)]
    train(ranks, range(3))
    wait_until(lambda: stored_steps(running.out))
    monkeypatch.setattr(ShardService, method, fail_afterwards)
    for step in range(3, 20):
        train(ranks, [step], nan_at=9)
        time.sleep(0.05)
    close_all(ranks)
    run = running.finish()
    assert failures and run.events("recovered")
    assert_stored_once(run, 4, 20)
    assert not any(run.table("steps")["late"].to_pylist())
    assert [(each.rule, each.step, each.ranks) for each in alarms(run)] == [("non_finite", 9, (2,))]


def test_pieces_outlive_their_bus_and_a_reader_outlives_the_pieces(bus):
    running = bus(shards=2)
    ranks = [running.rank(rank, 4) for rank in range(4)]
    train(ranks, range(3))
    close_all(ranks)
    running.host.abandon()
    assert list(Path(running.out).glob("*/log/*.piece"))
    before, early_reader = contents(ss.open_run(running.out)), Inspection(running.out)
    assert contents(bus(resume=True).finish()) == before == contents(early_reader)
    assert not early_reader.damage.files


def test_a_shards_full_disk_is_told_and_makes_no_rank_late(bus, monkeypatch):
    monkeypatch.setattr(step_buffer, "BYTE_CAP", 1)
    monkeypatch.setitem(watermark.DEADLINES, "train", 2)  # the next tick may be at once
    running, write = bus(shards=2), log_files.write
    ranks, feed = [running.rank(rank, 4) for rank in range(4)], ss.subscribe(running.out)

    def full(storage, name, entries):
        if name.endswith(".piece"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(storage, name, entries)

    monkeypatch.setattr(log_files, "write", full)
    train(ranks, range(3))
    assert "No space left" in next(item for item in feed if isinstance(item, ss.Alert)).message
    time.sleep(3)
    monkeypatch.setattr(log_files, "write", write)
    close_all(ranks)
    run = running.finish()
    assert_stored_once(run, 4, 3)
    assert not any(run.table("steps")["late"].to_pylist())


def test_the_local_shard_closes_its_oldest_steps_when_its_buffer_is_full(bus, monkeypatch):
    monkeypatch.setattr(step_buffer, "BYTE_CAP", 3 * 8 * WIDTH)
    monkeypatch.setitem(watermark.DEADLINES, "train", 3600)
    running = bus()
    ranks, feed = [running.rank(rank, 2) for rank in range(2)], ss.subscribe(running.out)
    for step in range(5):
        ranks[0].step(step)
    assert [next(feed).missing for _ in range(2)] == [(1,), (1,)]
    for step in range(5):
        ranks[1].step(step)
    close_all(ranks)
    run = running.finish()
    assert_stored_once(run, 2, 5)
    late = [row["step"] for row in run.table("steps", ["step", "late"]).to_pylist() if row["late"]]
    assert late == [0, 1]


def test_shards_write_to_s3(bus, moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    boto3.client("s3").create_bucket(Bucket="shards")
    running = bus("s3://shards/run", shards=2)
    ranks = [running.rank(rank, 2) for rank in range(2)]
    train(ranks, range(5))
    close_all(ranks)
    assert_stored_once(ss.open_run(running.out), 2, 5)
    assert_stored_once(running.finish(), 2, 5)
    assert not boto3.client("s3").list_objects_v2(Bucket="shards", Prefix="run/log")["KeyCount"]


def test_a_late_rank_is_stored_by_its_shard(bus, monkeypatch):
    monkeypatch.setitem(watermark.DEADLINES, "train", 1)
    running = bus(shards=2)
    ranks, feed = [running.rank(rank, 2) for rank in range(2)], ss.subscribe(running.out)
    ranks[0].step(0)
    assert next(feed).missing == (1,)
    ranks[1].step(0)
    close_all(ranks)
    run = running.finish()
    assert [step.ranks.tolist() for step in run.steps()] == [[0, 1]]
    rows = run.table("steps", ["rank", "missing", "late"]).sort_by("rank").to_pydict()
    assert rows == {"rank": [0, 1], "missing": ["1", ""], "late": [False, True]}


def test_under_tls_a_rank_that_cannot_reach_its_shard_is_relayed_and_obeys(
    bus, tmp_path, monkeypatch
):
    key, certificate = tmp_path / "bus.key", tmp_path / "bus.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    running = bus(shards=2, listen=ListenSettings(tls_cert=str(certificate), tls_key=str(key)))
    heard, refused, connect = [[], []], [], socket.create_connection
    ranks = [running.rank(0, 2, on_command=heard[0].append)]
    wait_until(lambda: heard[0])

    def through_a_firewall(address, timeout):
        if not running.link.address.endswith(f":{address[1]}"):
            refused.append(address)
            raise ConnectionRefusedError
        return connect(address, timeout)

    monkeypatch.setattr(channel.socket, "create_connection", through_a_firewall)
    ranks.append(running.rank(1, 2, on_command=heard[1].append))
    train(ranks, range(3))
    wait_until(lambda: stored_steps(running.out) == 6)
    running.host.client.tell(StopJob(reason="a test", grace=1, force=True))
    wait_until(lambda: all(own[-1].__struct_config__.tag == "stop" for own in heard))
    ranks[1].sender.put(event("note", {"text": "relayed"}))
    close_all(ranks)
    run = running.finish()
    assert_stored_once(run, 2, 3)
    assert refused and run.events("note")[0].data["text"] == "relayed"


def test_a_shard_refuses_a_second_process_of_one_rank(bus, caplog):
    running = bus(shards=2)
    first = running.rank(0, 2, host="a")
    wait_until(lambda: ss.open_run(running.out).events("join"))
    second = running.rank(0, 2, host="b")
    wait_until(lambda: "two processes claim rank 0" in caplog.text)
    close_all([first, second])


@pytest.mark.parametrize(
    ("world", "asked_for", "sizes"),
    [
        (2, None, None),
        (1024, None, None),
        (5000, 1, None),
        (2, 2, [1, 1]),
        (1032, None, [520, 512]),
        (16_384, None, [1024] * 16),
    ],
)
def test_shards_follow_the_world_size(world, asked_for, sizes):
    ranks = (Identity(incarnation="", rank=rank, world=world) for rank in range(world))
    shards = [shard_manager.shard_of(who, asked_for) for who in ranks]
    assert np.bincount(shards).tolist() == sizes if sizes else set(shards) == {LOCAL}


@pytest.mark.parametrize("count", ["0", "257", "two"])
def test_a_wrong_number_of_shards_is_refused(count):
    result = cli("run", "--shards", count, "--", "true")
    assert result.returncode == 2 and "from 1 to 256" in result.stderr


WORLD, STEPS = 1040, 23
FEW = {"weights": 3, "inputs": 1, "outputs": 3, "losses": 1, "local_gradients": 3, "gradients": 3}
RULE = """
import smdebug_stream as ss

class {name}(ss.Operator):
    {setting}
    def on_step(self, step):
        if step.step == 3:
            yield self.alert(step, f"{{step.stats.mean.shape}}, digest: {{bool(step.digest)}}")
"""


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """A run that is large enough for digests, and what two subscribers got of its first step."""
    folder = tmp_path_factory.mktemp("many")
    (folder / "rows.py").write_text(RULE.format(name="Rows", setting=""))
    (folder / "gist.py").write_text(RULE.format(name="Gist", setting="takes_digests = True"))
    running = Bus(folder / "run", rules=[folder / "rows.py", folder / "gist.py"])
    try:
        feeds = [ss.subscribe(running.out, digests=each) for each in (False, True)]
        ranks = Ranks(running.link, WORLD, FEW).join()
        for step in range(21):
            ranks.step(step, 1.0, Faults(slow=7))
        first = [next(feed) for feed in feeds]
        for feed in feeds:
            feed.close()
        ranks.wait_until_stored(21)
        ranks.hang(521, 31)
        wait_until(lambda: "hang" in [alert.rule for alert in alarms(running.out)])
        ranks.step(21, 1.0, Faults(slow=7, flipped=1030))
        ranks.step(22, 1.0, Faults(slow=7, flipped=1030, nan=600))
        ranks.close()
        yield running.finish(), *first
    finally:
        running.host.abandon()


def test_one_rank_in_a_thousand_is_named_from_digests_live_and_in_a_replay(many):
    run, *_ = many
    found = {alert.rule: alert for alert in alarms(run)}
    assert {rule: alert.ranks for rule, alert in found.items()} == {
        "straggler": (7,),
        "replica_divergence": (1030,),
        "non_finite": (600,),
        "hang": (521,),
        "rows": (),
        "gist": (),
    }
    assert found["replica_divergence"].tensor == "weights/encoder.layers.1.linear"
    assert found["non_finite"].tensor == "outputs/encoder.layers.1.linear"
    assert found["rows"].message == f"({WORLD}, 14), digest: False"
    assert found["gist"].message == f"({WORLD}, 5), digest: True"
    live, replayed = (cli(view, run.location, "--json").stdout for view in ("alerts", "replay"))
    assert sorted(live.splitlines()) == sorted(replayed.splitlines())


def test_readers_get_every_row_unless_they_ask_for_digests(many):
    run, whole, digested = many
    assert_stored_once(run, WORLD, STEPS)
    [stored] = run.steps(steps=0)
    assert whole.digest is None and np.array_equal(whole.stats.l2, stored.stats.l2)
    assert np.array_equal(digested.loss, stored.loss) and digested.signals == stored.signals
    merged = run.table("merged", steps=0).sort_by("order")
    assert merged["tensor"].to_pylist() == stored.names.tolist()
    np.testing.assert_allclose(merged["l2"], stored.stats.across_ranks().l2)


def test_the_views_read_a_run_with_digests(many, tmp_path):
    run, *_ = many
    assert f"incidents in {STEPS} steps on 1,040 ranks" in cli("watch", run.location).stdout
    [incident] = [alert.incident for alert in alarms(run) if alert.rule == "non_finite"]
    assert "outputs of rank 600" in cli("explain", run.location, incident).stdout
    assert cli("report", run.location, "--out", tmp_path / "r.html").returncode == 0
    assert "Gradients by layer" in (tmp_path / "r.html").read_text()
