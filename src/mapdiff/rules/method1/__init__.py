"""The rules of method 1. They are released, so their code never changes."""
