"""A training process's life in a run: joining, heartbeats, stopping and exiting."""
