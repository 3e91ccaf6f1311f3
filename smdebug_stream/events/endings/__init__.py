"""How a job ended, as the rule `rank_lost` and `triage` both read it from its events."""
