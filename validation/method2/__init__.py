"""The validation of what method 2 adds."""
