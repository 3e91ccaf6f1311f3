"""The run's one numbered stream of records, as the merge actor holds it."""
