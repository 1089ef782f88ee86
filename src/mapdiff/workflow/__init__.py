"""What the commands do: start, check, seal, review and verify a study."""
