"""Accepts the ranks' connections, reads their frames, and acknowledges them."""
