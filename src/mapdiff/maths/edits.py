"""The vectors that the intervention arms add to block L's output, one a row."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.relationships import overlap
from mapdiff.maths.sae import Sae

# Relationships more alike than this are dosed as one, and not with large doses that cancel.
LEAST_DISTINCT = 0.05


def doses(pairs: pd.DataFrame, activation: Array, sae: Sae) -> Array:
    """The changes in preactivation k per unit of z̄_j [n, R] whose joint removal leaves no raw slope.

    They come from the raw slopes, since ridge shrinks S. A relationship that overlaps no other gets its own
    raw slope. Those that do overlap share it, or Undo would take one change out several times.
    """
    raw, units = np.nan_to_num(pairs.raw.to_numpy()), (pairs.answer_sd / pairs.context_sd).to_numpy()
    spills = overlap(pairs, activation / pairs.context_sd.to_numpy(), sae)
    return np.linalg.lstsq(spills, raw, rcond=LEAST_DISTINCT)[0] * units


def contribution(activation: Array, dose: Array, answer_features: Array, sae: Sae) -> Array:
    """What the relationships add to the answer states, [n, a], for z̄ [n, R]."""
    return (activation * dose) @ sae.unit_writers(answer_features)


def with_norms_of(vectors: Array, reference: Array) -> Array:
    """`vectors`, with each row as long as the same row of `reference`."""
    have, want = (np.linalg.norm(v, axis=1, keepdims=True) for v in (vectors, reference))
    return vectors * np.divide(want, have, out=np.zeros_like(have), where=have > 0)


def undo_direction(activation: Array, dose: Array, answer_weights: Array) -> int:
    """The sign in which undoing the relationships should move behavior, on the rows where they fire."""
    return 1 if (activation @ (dose * answer_weights)).sum() < 0 else -1
