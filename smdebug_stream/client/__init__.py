"""Reads runs from another process: `subscribe` follows one, and `diff` compares two."""
