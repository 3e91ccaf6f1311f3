"""Says why a job ended, and what its scheduler should do."""
