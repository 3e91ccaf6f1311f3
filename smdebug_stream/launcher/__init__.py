"""What `run` and `serve` do around the bus: the job, its signals, its spools, and starting Ray."""
