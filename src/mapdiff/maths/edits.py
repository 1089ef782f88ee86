"""Steering vectors that the intervention arms add to block L's output, one for each prompt."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Codes
from mapdiff.maths.relationships import overlap
from mapdiff.maths.sae import Sae

# Singular-value cutoff: nearly collinear relationships would otherwise get large doses that cancel.
LEAST_DISTINCT = 0.05


def doses(pairs: pd.DataFrame, activation: Array, sae: Sae) -> Array:
    """Edit sizes [R], in preactivation k per unit of z̄_j, whose joint removal zeroes every raw slope.

    `activation` is z̄, [n, R]. Raw slopes are used because ridge shrinks S, and are solved jointly so that
    Undo removes a change once even where several relationships show it.
    """
    raw, units = np.nan_to_num(pairs.raw.to_numpy()), (pairs.answer_sd / pairs.context_sd).to_numpy()
    spills = overlap(pairs, activation / pairs.context_sd.to_numpy(), sae)
    return np.linalg.lstsq(spills, raw, rcond=LEAST_DISTINCT)[0] * units


def contribution(activation: Array, dose: Array, answer_features: Array, sae: Sae) -> Array:
    """What the relationships add to the answer states, [n, a], for z̄ [n, R]."""
    return (activation * dose) @ sae.unit_writers(answer_features)


def with_norms_of(vectors: Array, reference: Array) -> Array:
    """`vectors` [n, d], with each row rescaled to the norm of the same row of `reference`."""
    have, want = (np.linalg.norm(v, axis=1, keepdims=True) for v in (vectors, reference))
    return vectors * np.divide(want, have, out=np.zeros_like(have), where=have > 0)


def undo_direction(activation: Array, dose: Array, answer_weights: Array) -> int:
    """The predicted sign (+1 or −1) of the change in score when the relationships are undone."""
    return 1 if (activation @ (dose * answer_weights)).sum() < 0 else -1


def restored_features(codes: Codes, behavior_change: Array, most: int) -> Array:
    """The context features j with the largest |Σ Δz_j · change| ‖D_j‖, for `behavior_change` [n].

    Neither is centred or scaled, since a feature that moves alike on every prompt can drive a mean change,
    and one that hardly moves can drive none.
    """
    moved = codes.sae.in_state_units(codes.post - codes.pre)
    weight = np.abs(behavior_change @ moved)
    return np.argsort(-weight, kind="stable")[: min(most, np.count_nonzero(weight))]
