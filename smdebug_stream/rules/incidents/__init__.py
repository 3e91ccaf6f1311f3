"""Turns the rules' findings into alerts, and groups the alerts of one cause."""
