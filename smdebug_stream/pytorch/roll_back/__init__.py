"""`--roll-back` for PyTorch: snapshots of the training state in memory, and returns to them."""
