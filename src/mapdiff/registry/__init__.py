"""Seals, amendments and timestamps."""
