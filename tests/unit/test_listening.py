"""Two jobs on one host must not end up with one port, or one bus."""

import contextlib
import socket

import pytest
from support import free_port

import smdebug_stream as ss
from smdebug_stream.bus.lifecycle import Followers
from smdebug_stream.launcher.discovery.listening import ListenSettings
from smdebug_stream.protocol.messages import FollowerHeartbeat


def test_a_port_is_reserved_once_though_nothing_listens_on_it_yet():
    port = free_port()
    with contextlib.closing(ListenSettings(port=port).reserve()):
        with pytest.raises(ss.Error, match=f"can't listen on 127.0.0.1:{port}"):
            ListenSettings(port=port).reserve()
        with contextlib.closing(ListenSettings(port=port, or_any_port=True).reserve()) as other:
            assert other.number != port
        socket.create_server(("127.0.0.1", port)).close()  # as the merge actor does
    with contextlib.closing(ListenSettings(port=port).reserve()) as again:
        assert again.number == port


def test_a_task_of_another_job_is_no_guest():
    followers = Followers("job 1")
    with pytest.raises(ValueError, match="another job"):
        followers.hear(FollowerHeartbeat(follower="a", launch="job 2"))
    followers.hear(FollowerHeartbeat(follower="b", launch="job 1"))
    followers.hear(FollowerHeartbeat(follower="only its script knows"))
    assert followers.present() == 2
