"""Delivers a process's frames to the bus, in order, and keeps them on disk while it is down."""
