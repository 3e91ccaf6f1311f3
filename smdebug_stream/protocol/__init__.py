"""The messages and frames that pass between processes, and how a process reaches the bus."""
