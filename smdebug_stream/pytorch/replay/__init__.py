"""Replays a step to find the operator, line and samples that first made a NaN or an infinity.

| File | Its job |
|---|---|
| `tracer.py` | Keeps a step's calls, and decides when one is replayed |
| `rerun.py` | Runs one call again on a copy of the model, with a backward pass if need be |
| `loss_graph.py` | Searches the autograd graph of a loss that is computed outside any module |
| `dispatch_mode.py` | Follows non-finite values through the operators, and keeps that harmless |
| `side_effects.py` | Aborts it before it writes a file, uses the network or starts a process |
"""
