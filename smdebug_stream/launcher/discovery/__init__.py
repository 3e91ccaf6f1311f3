"""How the `run` processes of a job on several hosts agree on one bus, and find it."""
