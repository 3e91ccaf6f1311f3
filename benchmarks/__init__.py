"""Measures what the monitor costs, beside its peers. See docs/performance.md."""
