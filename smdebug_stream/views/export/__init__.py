"""Views that other tools open: the report, a trace, TensorBoard and Prometheus."""
