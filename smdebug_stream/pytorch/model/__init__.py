"""Finds the models that are being trained, and names their layers and parameters."""
