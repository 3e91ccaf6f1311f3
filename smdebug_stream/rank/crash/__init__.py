"""Gathers the evidence about why a process fails. Every process of a job imports this file."""
