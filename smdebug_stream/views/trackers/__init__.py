"""Sends a run's incidents, spread across ranks, timings and verdict to other tools: `--to`."""
