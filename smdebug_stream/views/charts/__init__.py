"""Turns a run's tables into charts, for the page and the report."""
