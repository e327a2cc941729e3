"""Estimate how fast a mapping runs, and search for the fastest."""
