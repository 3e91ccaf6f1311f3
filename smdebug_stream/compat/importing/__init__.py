"""Converts a folder that smdebug wrote into a run."""
