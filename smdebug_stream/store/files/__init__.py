"""A run's files, on disk or in S3: their names, checksums and damage."""
