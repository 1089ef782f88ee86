"""Edits to the running model, and the share of the change in behavior that they reverse.

`undo` and `restore` define the two edits, and `sensitivity` is their positive control. `generate` runs an
edit, `reversal` estimates its effect, `damage` checks ordinary tasks, and `heldout` gives the claims.
"""
