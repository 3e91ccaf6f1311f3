"""Writes a run for other tools: the HTML report, a Perfetto trace, TensorBoard and Prometheus."""
