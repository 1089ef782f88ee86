"""Decision rules and table schemas: one package for each method version, frozen once released."""
