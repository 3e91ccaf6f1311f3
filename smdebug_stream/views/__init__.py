"""Everything that shows a run to people: the terminal, the live page, the report and exports."""
