"""The search for relationships: pairs of a context feature j and an answer feature k whose link changed.

`screen` ranks all pairs, `pressure` finds the features that bear on the behavior, `shortlist` examines the
best pairs on fit and discovery rows, and `candidates` chooses those to freeze. None reads a held-out row.
"""
