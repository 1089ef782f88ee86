"""Pre-registration: seals, amendments, timestamps and reviews."""
