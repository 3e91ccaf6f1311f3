"""Computes a PyTorch tensor's statistics, on whichever device holds it."""
