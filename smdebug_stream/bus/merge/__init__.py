"""Joins the ranks' frames into whole steps, by watermarks. It does no I/O and reads no clock."""
