"""Commands from the bus to the ranks: stop at an agreed step, or send evidence for an alert."""
