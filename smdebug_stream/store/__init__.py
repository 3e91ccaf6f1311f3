"""Stores a run on disk or in S3, as a write-ahead log and public Arrow tables, and reads it back.

A *run* is all that was recorded of one job. Its records form one stream, and a record's number in
that stream is its *position*.
"""

PRIVATE = "_smdebug_stream"
"""The folder, inside a run, for all that only this package reads. No job has one of that name."""
