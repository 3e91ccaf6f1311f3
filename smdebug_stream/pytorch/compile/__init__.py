"""Reads layers' outputs inside code that torch.compile has generated."""
