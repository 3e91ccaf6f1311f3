"""A rank with a real sender and made-up steps, which starts far sooner than one with a framework.

    made_up_rank.py RANK WORLD MEETING [--until FILE] [--linger SECONDS]

The ranks meet by files in the folder MEETING. From step 10, the last one's weight is its own.
"""

import argparse
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import FakeRank, wait_until

from smdebug_stream.protocol.link import Link

parser = argparse.ArgumentParser()
parser.add_argument("rank", type=int)
parser.add_argument("world", type=int)
parser.add_argument("meeting", type=Path)
parser.add_argument("--until", type=Path, help="wait for this file after half the steps")
parser.add_argument("--linger", type=float, default=0)
options = parser.parse_args()

options.meeting.mkdir(exist_ok=True)
(options.meeting / str(options.rank)).touch()
wait_until(lambda: len(list(options.meeting.iterdir())) == options.world, 120)

rank = FakeRank(Link.from_environment(), options.rank, options.world, host=socket.gethostname())
for step in range(20):
    if step == 10 and options.until:
        wait_until(options.until.exists, 120)
    has_drifted = step >= 10 and options.rank == options.world - 1
    rank.step(step, {"losses/loss": 1 / (step + 1), "weights/w": [step + has_drifted / 2, 1.0]})
time.sleep(options.linger)
rank.close(timeout=1)
