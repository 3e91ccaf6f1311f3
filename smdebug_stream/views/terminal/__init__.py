"""Views for a terminal: the summary, `watch`, and the list of rules."""
