"""A run on disk or S3: the private log, the public Arrow tables, and reading both."""
