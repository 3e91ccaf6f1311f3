"""A run on disk or S3: the private log, the public Arrow tables, and reading both."""

PRIVATE = "_smdebug_stream"
"""The folder, inside a run, for all that only this package reads. No job has one of that name."""
