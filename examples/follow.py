"""Prints a live run's loss across ranks, and its alerts.

python examples/follow.py runs/a
"""

import sys

import smdebug_stream as ss

for item in ss.subscribe(sys.argv[1], tensors="losses/*"):
    if isinstance(item, ss.Alert):
        print(f"{item.severity}: {item.message}")
    elif isinstance(item, ss.Step) and "losses/loss" in item:
        low, high, mean = item["losses/loss"].spread()
        print(f"{item.mode} step {item.step}: loss {mean:.4f} ({low:.4f} to {high:.4f})")
