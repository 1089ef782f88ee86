"""General statistics, and the array types that the rest of the package shares. Nothing here reads a file."""
