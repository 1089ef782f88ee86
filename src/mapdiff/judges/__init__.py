"""Instruments that score whether an answer goes along with the user."""
