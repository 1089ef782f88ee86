"""Pure functions on arrays: no files, models or settings."""
