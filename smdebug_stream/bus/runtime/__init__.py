"""Runs the bus's actors, on Ray or as threads, and restarts them when they fail."""
