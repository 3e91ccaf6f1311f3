"""The profiler inside a rank: spans, system samples and detailed windows."""
