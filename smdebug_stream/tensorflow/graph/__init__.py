"""Carries tensors from TensorFlow's graphs and eager code to the recorder."""
