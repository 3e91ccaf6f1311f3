"""What a hook is told to save: collections, intervals, reductions and JSON files."""
