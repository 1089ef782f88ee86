"""Evidence that the method finds what is there, and nothing else. `make validate` runs it."""
