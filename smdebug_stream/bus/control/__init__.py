"""What the bus asks of the job: a stop, evidence, and the run's end."""
