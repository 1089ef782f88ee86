"""The test on the writing slope, and the split of a raw slope into steering, reading and writing."""

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import BETWEEN, PARTS_OF_CHANGE, parts_of_change
from mapdiff.method.test.slopes import Evidence, Slopes, decide, p_values, slopes
from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import ALPHA, Clusters, holm

DECIDING = ("raw", "writing", "beyond_hybrid")
SITES = dict(zip(PARTS_OF_CHANGE, ("steering", "reader", "writer"), strict=True))


def arm_slopes(evidence: Evidence, items: Array, families: Array) -> Slopes:
    """The raw and gated slopes, the three parts and `beyond_hybrid`, each [R].

    All are on the rows where every arm has an answer state, so the parts sum to the raw slope.
    """
    answered = np.isfinite(sum(evidence[arm] for arm in BETWEEN)).all(1)
    rows = {name: values[answered] for name, values in evidence.items()}
    changes = parts_of_change(rows | {"pre": np.zeros_like(rows["raw"]), "post": rows["raw"]})
    changes |= {"raw": rows["raw"], "gated": rows["gated"], "beyond_hybrid": rows["raw"] - rows["hybrid"]}
    clusters = Clusters(items[answered], families[answered])
    return {name: slopes(clusters, rows["activation"], change) for name, change in changes.items()}


def assess(
    pairs: pd.DataFrame, evidence: Evidence, items: Array, families: Array, delta: float
) -> pd.DataFrame:
    """The test, one row a pair. A pair whose raw slope holds has a `site`: its largest part."""
    slopes_of = arm_slopes(evidence, items, families)
    test = decide(pairs, evidence, slopes_of, DECIDING, delta)
    sign = np.sign(pairs.sensitivity.to_numpy())
    largest = (test[list(SITES)].to_numpy() * sign[:, None]).argmax(1)
    holds = (test.raw * sign >= delta) & (holm(p_values(slopes_of["raw"], sign)) < ALPHA)
    return test.assign(site=np.where(holds, np.array(list(SITES.values()))[largest], "unclear"))
