"""Running language models: generation, capture and edits."""
