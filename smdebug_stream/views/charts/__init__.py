"""Turns a run's tables into Plotly figures, for the page and the report."""
