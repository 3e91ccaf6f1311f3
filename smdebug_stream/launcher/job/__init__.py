"""Runs the user's command as a child process, with its terminal and signals."""
