"""How much of the maps' difference the SAEs can express."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.features import Encoded
from mapdiff.maths.maps import MapPair

POWER_STEPS = 50


def coverage(pairs: pd.DataFrame, maps: MapPair, rows: Encoded) -> dict[str, float]:
    """The operator term's variance explained via the context SAE, via both SAEs, and by `pairs` alone."""
    context, answer = rows.saes
    # The encoder is nonlinear, so a change is measured between reconstructions before and after it.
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
    """95% upper bounds on the share of the operator term's leading direction that each SAE reconstructs.

    Both are NaN if that direction does not significantly predict the observed change in the answers.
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
    # A sub-threshold change is lost too, but is no blind spot if the SAE reconstructs its direction.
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
