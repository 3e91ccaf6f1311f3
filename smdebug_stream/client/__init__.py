"""Following a run from another process, live or from its files."""
