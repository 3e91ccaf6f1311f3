"""Ranks that are Ray actors. Each trains, does what is its to do next, and is killed by Ray."""

import contextlib
import os
import signal
import sys
import threading

import ray

from smdebug_stream.rank import process

NEXT = ("nothing", "fail", "die", "train_in_a_thread", "train_on_in_a_thread")


@ray.remote(num_cpus=0)
class Rank:
    def train(self, rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(NEXT)))
        recorder = process.recorder()
        recorder.heartbeat.thread = threading.get_ident()
        recorder.end_step()

    def nothing(self, rank):
        pass

    def fail(self, rank):
        raise KeyError("label")

    def die(self, rank):
        os.kill(os.getpid(), signal.SIGKILL)

    def train_in_a_thread(self, rank):
        thread = threading.Thread(target=self.train, args=(rank,))
        thread.start()
        thread.join()

    def train_on_in_a_thread(self, rank):
        has_trained = threading.Event()

        def train_on():
            self.train(rank)
            has_trained.set()
            threading.Event().wait()

        threading.Thread(target=train_on).start()
        has_trained.wait()


ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1])
actors = [Rank.remote() for _ in NEXT]
ray.get([actor.train.remote(rank) for rank, actor in enumerate(actors)])
for rank, actor in enumerate(actors):
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(getattr(actor, NEXT[rank]).remote(rank))
    ray.kill(actor)
