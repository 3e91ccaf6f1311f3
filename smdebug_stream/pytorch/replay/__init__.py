"""Finds the operator, the line and the samples in which a NaN or an infinity was born.

| File | Its job |
|---|---|
| `tracer.py` | Keeps a step's calls, and decides when one is replayed |
| `rerun.py` | Runs one call again, forward or backward too |
| `model_copy.py` | The copy of the model that it runs on |
| `dispatch_mode.py` | Follows non-finite values through the operators, and keeps that harmless |
| `side_effects.py` | Gives it up before it writes a file, uses the network or starts a process |
"""
