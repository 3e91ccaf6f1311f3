"""How the tasks of a job on several hosts find their one bus."""
