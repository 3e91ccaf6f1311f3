"""smdebug's `Rule`, run over a stored trial or live."""
