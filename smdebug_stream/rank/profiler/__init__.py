"""The profiler inside a rank: timed spans, samples of the host's load, and detailed profiles.

A detailed profile covers a *window*: a few steps or seconds, for which a real profiler is run.
"""
