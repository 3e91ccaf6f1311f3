"""Tells how DDP, FSDP, DeepSpeed, Horovod and the like split a model over ranks.

These functions only read attributes, and never communicate. Many of those are private, and change
from release to release, so callers contain their errors.

To support another library, add a module here. Then name its wrapper in `model/wrappers.py`, its
groups of ranks in `model/layers.py`, and any function to wrap in `WRAPPERS` in `adapter.py`.
"""
