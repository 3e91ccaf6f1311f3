"""Writes a run, and keeps other writers out of it."""
