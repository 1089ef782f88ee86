"""The two SAEs, one of context states and one of answer states, each shared by both checkpoints.

`codes` encodes states, `saes` trains and stores the SAEs, `semantics` checks that their features mean
something, and `fitness` holds their gate.
"""
