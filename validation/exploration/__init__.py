"""A blind test of `mapdiff explore`, on adapters with hidden rules."""
