"""Training, saving and loading SAEs."""
