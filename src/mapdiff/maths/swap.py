"""Reader and writer effects, and the relationship test on the writer slope.

a(r, w) is the answer under reader r and writer w. With the reader fixed the context state is identical, so
a(r, post) − a(r, pre) is a change in the map from it, with nothing estimated.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.maths import relationships
from mapdiff.maths.algebra import product
from mapdiff.maths.arrays import Array, centred
from mapdiff.maths.features import Encoded
from mapdiff.maths.intervals import ALPHA, Clusters, Estimate, holm, indicator
from mapdiff.maths.relationships import PAIR, Evidence
from mapdiff.maths.states import CHECKPOINTS, States

SLOPES = ("writer", "reader", "writer_under_pre", "writer_under_post")


class Hybrids(NamedTuple):
    """A value for each row under the two hybrids, named reader first; NaN where there is none."""

    pre_post: Array
    post_pre: Array

    def writer_effects(self, pre: Array, post: Array) -> tuple[Array, Array]:
        """Post's writer minus pre's, under pre's reader and under post's."""
        return self.pre_post - pre, post - self.post_pre

    def effects(self, pre: Array, post: Array) -> dict[str, Array]:
        """`writer` and `reader` sum to post − pre. `interaction` is the difference of writer effects."""
        under_pre, under_post = self.writer_effects(pre, post)
        writer = (under_pre + under_post) / 2
        return {"writer": writer, "reader": post - pre - writer, "interaction": under_post - under_pre}


def measure(pairs: pd.DataFrame, rows: Encoded, hybrids: Hybrids | None) -> Evidence:
    """For each reader, z_j and the writer effect on preactivation k, [n, R], in the screen's sds."""
    j, k, context_sd, answer_sd = (pairs[name].to_numpy() for name in (*PAIR, "context_sd", "answer_sd"))
    codes, readers = (
        rows.context.only(j).stacked() / context_sd,
        rows.saes.answer.encoder[k] / answer_sd[:, None],
    )
    effects: Any = np.full(codes.shape, np.nan)
    if hybrids:
        both = hybrids.writer_effects(rows.states.answer_pre, rows.states.answer_post)
        effects = [product(effect, readers.T) for effect in both]
    found = {f"activation_{c}": own for c, own in zip(CHECKPOINTS, codes, strict=True)}
    return found | {f"writer_{c}": own for c, own in zip(CHECKPOINTS, effects, strict=True)}


def slopes(evidence: Evidence, items: Array, families: Array) -> dict[str, list[Estimate]]:
    """Each of `SLOPES` for each pair, on the rows where both hybrids have an answer state."""
    keep = np.isfinite(evidence["writer_pre"] + evidence["writer_post"]).all(1)
    z, y = ([evidence[f"{name}_{c}"][keep] for c in CHECKPOINTS] for name in ("activation", "writer"))
    once, twice = (Clusters(np.tile(items[keep], times), np.tile(families[keep], times)) for times in (1, 2))
    # Centred under each reader, or a writer effect that differs between the readers would pass for a slope.
    stacked = (np.vstack([centred(own) for own in both]) for both in (z, y, np.sqrt(z)))
    reader = evidence["raw"][keep] - (y[0] + y[1]) / 2
    each = (
        relationships.slopes(once, *own) for own in [((z[0] + z[1]) / 2, reader), *zip(z, y, strict=True)]
    )
    return dict(zip(SLOPES, [twice.slopes(*stacked), *each], strict=True))


def assess(
    pairs: pd.DataFrame, evidence: Evidence, items: Array, families: Array, delta: float
) -> pd.DataFrame:
    """`relationships.assess` with the writer slope in place of the adjusted one, and each pair's `site`."""
    clusters, sign = Clusters(items, families), np.sign(pairs.sensitivity.to_numpy())
    table, found = relationships.assess(pairs, evidence, clusters, delta), slopes(evidence, items, families)
    for name, estimates in found.items():
        for end, part in {"": "value", "_low": "low", "_high": "high"}.items():
            table[name + end] = np.array([getattr(estimate, part) for estimate in estimates], float)
    found["raw"] = relationships.slopes(clusters, evidence["activation"], evidence["raw"])
    p = {name: p_values(found[name], sign) for name in ("raw", "writer", "reader")}
    large = {name: table[name] * sign >= delta for name in p}
    table["p"] = np.maximum(p["raw"], p["writer"])
    table["p_holm"] = holm(table.p.to_numpy())
    table["passes"] = large["raw"] & large["writer"] & (table.p_holm < ALPHA)
    table["replicated"] = table.passes & table.passes_gate
    writer, reader = (large[name] & (holm(p[name]) < ALPHA) for name in ("writer", "reader"))
    return table.assign(
        site=np.select([writer & reader, writer, reader], ["both", "writer", "reader"], "unclear")
    )


def p_values(estimates: list[Estimate], sign: Array) -> Array:
    """One-sided, each in the direction of its `sign`."""
    return np.array([e.times(own).p_positive() for e, own in zip(estimates, sign, strict=True)], float)


def without_writer_effect(
    real: Hybrids, states: States, simulated: States, rng: np.random.Generator
) -> Hybrids:
    """Hybrids for `simulated` rows, with the `real` writer effects, centred and shuffled by item."""
    effects = np.stack(real.writer_effects(states.answer_pre, states.answer_post))
    keep = np.isfinite(effects[..., 0]).all(0)
    by_item, rows = indicator(states.items[keep]), np.empty(len(simulated), int)
    rows[simulated.clusters.items.indices] = np.resize(
        by_item[rng.permutation(by_item.shape[0])].indices, len(rows)
    )
    under_pre, under_post = (centred(effect[keep], np.float32)[rows] for effect in effects)
    return Hybrids(simulated.answer_pre + under_pre, simulated.answer_post - under_post)
