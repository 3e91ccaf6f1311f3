"""Saves the tensors that a hook's collections ask for, and indexes them."""
