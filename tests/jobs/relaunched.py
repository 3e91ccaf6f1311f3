"""A rank with made-up steps, which ends in another way at each launch.

    relaunched.py FOLDER ENDING...

RANK and WORLD_SIZE place it. It counts its launches in FOLDER, and notes there what it inherited.
An ending is one of `ERRORS`, or `finish`, `absent` (fails before it is a rank), `wait` (for a
signal), `hang`, or several of these for the ranks in turn, as in `finish,storage`.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import FakeRank, wait_until

from smdebug_stream.protocol.link import Link
from smdebug_stream.protocol.messages import Heartbeat
from smdebug_stream.rank.transport.sender import event

ERRORS = {
    "storage": ("OSError", "[Errno 116] Stale file handle: '/data/part-7.tar'"),
    "script": ("KeyError", "'label'"),
    "ecc": ("RuntimeError", "CUDA error: uncorrectable ECC error encountered"),
}

folder, endings = Path(sys.argv[1]), sys.argv[2:]
number, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
with (folder / f"launches-{number}").open("a") as launches:
    print(socket.gethostname(), signal.getsignal(signal.SIGHUP).name, file=launches)
launch = len((folder / f"launches-{number}").read_text().splitlines()) - 1
choices = endings[launch].split(",")
ending = choices[number % len(choices)]
if ending == "absent":
    os.kill(os.getpid(), signal.SIGKILL)

beat = Heartbeat(idle=0)
link = Link.from_environment()
rank = FakeRank(link, number, world, host=socket.gethostname(), status=lambda: beat)
steps = 3 + launch  # or triage would take it for the same failure again
for step in range(steps):
    rank.step(step)
(folder / f"trained-{launch}-{number}").touch()
wait_until(lambda: len(list(folder.glob(f"trained-{launch}-*"))) == world, 120)
if ending == "hang":
    beat = Heartbeat(idle=3600, step=steps, stack=["train.py:7 in read_batch"])
if ending in ("wait", "hang"):
    time.sleep(300)
elif ending == "finish":
    rank.close()
else:
    kind, text = ERRORS[ending]
    error = {"types": [kind, "Exception"], "text": text}
    error |= {"errno": "ESTALE"} if ending == "storage" else {}
    failure = {"how": "exception", "error": f"{kind}: {text}", "errors": [error]}
    rank.sender.close(event("exit", failure, steps))
    os._exit(3)
