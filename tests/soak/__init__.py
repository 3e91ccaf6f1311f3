"""Healthy jobs on real data, none of which may raise an alarm: `make soak`."""
