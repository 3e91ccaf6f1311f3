"""Access to a run's files, on disk or in S3: their names, their checksums, and writer fencing."""
