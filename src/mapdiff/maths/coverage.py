"""How much of the maps' difference the SAEs can express."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair

POWER_STEPS = 50


def coverage(pairs: pd.DataFrame, maps: MapPair, rows: Encoded) -> dict[str, float]:
    """The share of the operator term's variance that the SAEs reach, and that `pairs` alone reach."""
    context, answer = rows.saes
    # What the answer SAE can say of a move is the difference between the reconstructions around it.
    read = maps.operator_term(replace(rows.states, context_pre=context.decode(rows.context.pre)))
    through = answer.decode(answer.encode(rows.states.answer_pre + read) - rows.answer.pre)
    drive = rows.context.pre[:, pairs.context_feature.to_numpy()].toarray() * pairs.sensitivity.to_numpy()
    alone = drive @ answer.unit_writers(pairs.answer_feature.to_numpy())
    term, parts = (
        maps.operator_term(rows.states),
        {"context_sae": read, "both_saes": through, "relationships": alone},
    )
    return {name: _kept(term, part) for name, part in parts.items()}


def blind_spots(maps: MapPair, rows: Encoded) -> dict[str, float]:
    """The most that each SAE may keep of the operator term's leading direction: a 95% upper bound.

    An SAE can explain most of the variance and still be blind to the one direction that changed. Only the
    part of the term that shows in the answers counts. If none does, there is nothing to miss, and it is NaN.
    """
    (context, answer), states = rows.saes, rows.states
    term = centred(maps.operator_term(rows.states))
    writes = _leading(term.T)
    drive, change = term @ writes, centred(states.answer_change @ writes)
    if not states.clusters.slope(drive, change).low > 0:
        return {"context_direction": np.nan, "answer_direction": np.nan}
    read = centred(context.decode(rows.context.pre) @ (writes @ maps.operator_change))
    written = centred(answer.decode(rows.answer.post - rows.answer.pre))
    kept_in, kept_out = (
        states.clusters.ratio(part, drive * change).high
        for part in (read * change, drive * (written @ writes))
    )
    # A change that stays below a feature's gate is lost too, but along a direction that the SAE knows.
    lost = drive @ (states.answer_change - written)
    known = _kept(states.answer_post @ lost, answer.decode(rows.answer.post) @ lost)
    return {"context_direction": kept_in, "answer_direction": float(np.fmax(kept_out, known))}


def _leading(matrix: Array) -> Array:
    """The first left singular vector, by power iteration; zero for a matrix of zeros."""
    vector = matrix[:, np.argmax((matrix**2).sum(0))]
    for _ in range(POWER_STEPS):
        vector = matrix @ (vector @ matrix)
        vector /= np.linalg.norm(vector) or 1
    return vector


def _kept(whole: Array, part: Array) -> float:
    total = whole.var(0).sum()
    return float(1 - (whole - part).var(0).sum() / total) if total else np.nan
