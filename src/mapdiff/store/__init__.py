"""The run folder: artifacts and their schemas."""
