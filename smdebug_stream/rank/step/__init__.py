"""What a rank collects during one step: rows of statistics, phases and counts."""
