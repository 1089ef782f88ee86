"""Runs and explorations, opened from Python."""
