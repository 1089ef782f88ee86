"""The plan's schema: typed settings, with no behavior."""
