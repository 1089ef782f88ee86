"""Edits to the running model: a vector is added to block L's output, and the answers are scored afresh.

`conditions` names the edits and `generate` runs them. `undo` subtracts the frozen relationships, and
`restore` puts back pre's context features. `sensitivity` tries each site's complete edit before the freeze.
`damage` checks ordinary tasks, `effects` compares an edit with its controls, and `heldout` gives the claims.
"""
