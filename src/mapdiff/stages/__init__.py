"""Stages read artifacts, call the parts below them and write artifacts."""
