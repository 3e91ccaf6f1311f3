"""A job whose texts hold the secret in HF_TOKEN, and a password in a URL. It ends in an error."""

import os
import subprocess
import sys
import time

import torch

import smdebug_stream as ss
from smdebug_stream.pytorch import Hook

TOKEN = os.environ["HF_TOKEN"]
URL = sys.argv[2]


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).log() * len("https://me:in-the-source@example.org")


class Unprintable:
    def __str__(self):
        raise OSError(TOKEN)


def has_heartbeat():
    return any("error" in event.data for event in ss.open_run(sys.argv[1]).events("heartbeat"))


hook, model = Hook(), Net(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
torch.nn.init.ones_(model.weight)
for step in range(4):
    with hook.span("download", url=URL, headers={"X-Key": TOKEN}):
        model(torch.full((3, 2), -9.0 if step == 3 else 9.0)).sum().backward()
    optimizer.step()
hook.record_trace_events(time.time(), op_name=f"fetch {URL}", duration=0.1, key=TOKEN)
with hook.span("upload", to=Unprintable()):
    pass
try:
    subprocess.run(["false", TOKEN, URL], check=True)
finally:
    while not has_heartbeat():
        time.sleep(0.2)
