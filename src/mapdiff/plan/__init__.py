"""The schema of `prereg.toml`."""
