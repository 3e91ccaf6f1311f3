"""The read-only server behind `smdebug-stream mcp`, which tells a coding agent about runs."""
