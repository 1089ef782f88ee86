"""The stages that method 2 adds or replaces."""
