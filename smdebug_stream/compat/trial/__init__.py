"""smdebug's `Trial` and `Tensor`, which read what a hook saved."""
