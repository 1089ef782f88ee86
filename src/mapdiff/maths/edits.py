"""The vectors that the intervention arms add to block L's output, one a row."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.sae import Sae


def doses(pairs: pd.DataFrame) -> Array:
    """The change in preactivation k per unit of z̄_j: the raw discovery slope, since ridge shrinks S."""
    return np.nan_to_num((pairs.raw * pairs.answer_sd / pairs.context_sd).to_numpy())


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
