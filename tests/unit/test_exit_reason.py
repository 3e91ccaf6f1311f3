"""How a rank describes the exception that ended it."""

import builtins
import errno
import os
import shutil
import socket
import sys
import threading
import traceback

import pytest

from smdebug_stream.rank.crash import exceptions, full_disk
from smdebug_stream.rank.crash.exceptions import describe, format_error
from smdebug_stream.rank.crash.stacks import users_line


def test_a_syntax_error_gives_its_message_and_not_the_code_that_it_quotes():
    with pytest.raises(SyntaxError) as raised:
        compile("x = = 1", "model.py", "exec")
    assert format_error(raised.value, 100) == "SyntaxError: invalid syntax"
    assert describe(raised.value)["line"] == "model.py:1 in <module>"


def test_a_message_of_several_lines_is_kept_up_to_the_limit():
    assert format_error(ValueError("first\n  second"), 23) == "ValueError: first\n  sec"


def failure_of(action, *arguments):
    with pytest.raises(BaseException) as caught:
        action(*arguments)
    return describe(caught.value)


def read_shard():
    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "/data/7.tar")


def test_a_wrapped_error_keeps_its_cause_and_the_line_of_that_cause():
    def load():
        try:
            read_shard()
        except OSError as error:
            raise RuntimeError("no batch") from error

    failure = failure_of(load)
    outer, inner = failure["errors"]
    assert (failure["error"], outer["text"]) == ("RuntimeError: no batch", "no batch")
    assert (inner["errno"], inner["filename"]) == ("ESTALE", "/data/7.tar")
    assert inner["types"] == ["OSError", "Exception", "BaseException"]
    assert failure["line"].endswith("in read_shard") and failure["stack"][-1].endswith("in load")
    assert (failure["host"], failure["pid"]) == (socket.gethostname(), os.getpid())
    assert "disk" not in failure


def test_an_error_in_a_fallback_has_its_own_line_and_a_suppressed_context_is_left_out():
    def fall_back():
        try:
            {}["key"]
        except KeyError:
            read_shard()

    def suppress():
        try:
            fall_back()
        except OSError:
            raise ValueError("bad") from None

    failure = failure_of(fall_back)
    assert failure["line"].endswith("in read_shard")
    assert [each["types"][0] for each in failure["errors"]] == ["OSError", "KeyError"]
    assert len(failure_of(suppress)["errors"]) == 1


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups are new in 3.11")
def test_a_group_lists_its_members():
    group = builtins.ExceptionGroup("both", [MemoryError(), TimeoutError("slow")])
    kinds = [each["types"][0] for each in describe(group)["errors"]]
    assert kinds == ["ExceptionGroup", "MemoryError", "TimeoutError"]


def test_an_error_that_a_worker_passes_on_as_text_is_read_back():
    def in_worker():
        try:
            read_shard()
        except OSError as error:
            raise LookupError("sample 3\nis lost") from error

    with pytest.raises(LookupError) as original:
        in_worker()
    printed = "".join(traceback.format_exception(original.value))
    failure = describe(RuntimeError(f"Caught LookupError in worker 0.\nOriginal {printed}"))
    found = [(each["types"][:2], each["text"], each.get("errno")) for each in failure["errors"]]
    assert found == [
        (["RuntimeError", "Exception"], "Caught LookupError in worker 0.", None),
        (["LookupError", "Exception"], "sample 3\nis lost", None),
        (["OSError", "Exception"], "[Errno 116] Stale file handle: '/data/7.tar'", "ESTALE"),
    ]
    assert failure["errors"][2]["filename"] == "/data/7.tar"
    assert failure["line"].endswith("in in_worker")


def test_hostile_and_huge_errors_are_described_within_bounds(monkeypatch):
    class Unprintable(Exception):
        def __str__(self):
            raise MemoryError

    loop = Unprintable()
    loop.__cause__ = ValueError()
    loop.__cause__.__cause__ = loop
    assert [each["types"][0] for each in describe(loop)["errors"]] == ["Unprintable", "ValueError"]

    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    huge = describe(OSError(errno.EIO, "x " * 200_000 + "hunter2hunter2", "/hunter2hunter2"))
    assert len(repr(huge)) < 20_000 and "hunter2" not in repr(huge)
    assert huge["errors"][0]["text"].endswith("***: '/***'")


SITE = "/env/lib/python3.12/site-packages"
RUNPY = "<frozen runpy>"


@pytest.mark.parametrize(
    ("files", "own"),
    [
        (["/me/train.py", "/me/net.py", f"{SITE}/torch/nn/modules/linear.py"], 1),
        (["/me/train.py", f"{SITE}/timm/models/vit.py", "/usr/lib/python3.12/gzip.py"], 0),
        (["/me/train.py", "/tmp/torchinductor_me/ab/cab.py", "<eval_with_key>.3"], 0),
        ([RUNPY, f"{SITE}/mine/train.py", f"{SITE}/mine/net.py", f"{SITE}/einops/ops.py"], 2),
        (["/env/bin/train", f"{SITE}/hydra/main.py", f"{SITE}/mine/cli.py", f"{SITE}/PIL/a.py"], 2),
        (["/env/bin/torchrun", f"{SITE}/torch/distributed/run.py"], None),
    ],
)
def test_the_users_line_is_in_no_library(files, own):
    stack = [f"{file}:1 in f" for file in files]
    assert users_line(stack) == ("" if own is None else stack[own])


@pytest.mark.parametrize(("installer", "own"), [("pip", 1), ("conda", 0)])
def test_a_package_that_pip_installed_from_a_folder_is_the_users(tmp_path, installer, own):
    metadata = tmp_path / "site-packages" / "my_project-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "INSTALLER").write_text(installer)
    (metadata / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///src"}')
    (metadata / "RECORD").write_text("mine/net.py,,\n")
    stack = ["/me/train.py:1 in f", f"{metadata.parent}/mine/net.py:2 in g"]
    assert users_line(stack) == stack[own]


def test_a_failed_write_names_its_file_and_not_another_in_the_frame(tmp_path):
    def save(config, folder):
        with open(config) as settings, open(folder / "out.bin", "wb") as stream:
            assert settings.read() and stream.write(b"1")
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    (tmp_path / "config.json").write_text("{}")
    disk = failure_of(save, tmp_path / "config.json", tmp_path)["disk"]
    assert disk["path"] == str(tmp_path / "out.bin")
    assert disk["total"] == shutil.disk_usage(tmp_path).total


def test_full_shared_memory_is_not_a_full_disk():
    text = "unable to write to file </torch_81_37_0>: No space left on device (28)"
    failure = describe(RuntimeError(text))
    assert failure["shared_memory"]["path"] == "/dev/shm" and "disk" not in failure


def test_a_file_server_that_never_answers_does_not_hold_up_the_exit(monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(full_disk, "space_at", lambda path: answer.wait(60))
    monkeypatch.setattr(exceptions, "MAX_DISK_SECONDS", 0.01)
    failure = describe(OSError(errno.ENOSPC, "No space left on device", "/nfs/a"))
    assert "disk" not in failure and failure["errors"][0]["filename"] == "/nfs/a"
    answer.set()
