"""The data that travels and is stored: statistics, steps, alerts, and their wire form."""
