"""A rank with made-up steps, whose `run` process gets a scheduler's signal after step 19.

warned.py leaves|carries_on|killed RUN
"""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import FakeRank, wait_until

import smdebug_stream as ss
from smdebug_stream.protocol.link import Link

ending, out = sys.argv[1:]
heard = []
signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
rank = FakeRank(Link.from_environment(), 0, 1)
for step in range(20):
    rank.step(step)
if ending == "killed":
    wait_until(lambda: len(ss.open_run(out).table("steps")) == 20, 120)
    print("stored", flush=True)
    time.sleep(300)
os.kill(os.getppid(), signal.SIGUSR1)
wait_until(lambda: heard and ss.open_run(out).events("signal"), 120)
if ending == "carries_on":
    time.sleep(1)
    for step in range(20, 40):
        rank.step(step)
rank.close()
