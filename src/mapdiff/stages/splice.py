"""What the next token loses when the context state is replaced by its reconstruction."""

import numpy as np
import pandas as pd

from mapdiff.maths.arrays import Array
from mapdiff.maths.sae import Sae
from mapdiff.maths.sae_fitness import Check
from mapdiff.models.pair import Pair
from mapdiff.stages.context import Context
from mapdiff.stages.loading import Split, clusters_of


def splice(run: Context, rows: Split, sae: Sae, checkpoint: str) -> tuple[Check | None, str]:
    """The share of the next-token KL from putting in the mean context that the reconstruction avoids.

    It comes with a note, which says why if there is no such share.
    """
    pair = run.pair()
    if pair is None:
        return None, "It needs the model."
    chosen = np.sort(run.rng("splice").permutation(len(rows.prompts))[: run.plan.saes.splice_rows])
    every = rows.states.context(checkpoint)
    context, prompts = every[chosen], rows.prompts.iloc[chosen]
    stand_ins = (sae.decode(sae.encode(context)), every.mean(0))
    rebuilt, mean = (_divergence(pair, checkpoint, prompts, stand_in - context) for stand_in in stand_ins)
    kept = clusters_of(prompts).explained(rebuilt, mean)
    if np.isnan(kept.value):
        return None, "The next token does not depend on this state."
    note = f"KL {rebuilt.mean():.3g} nats, against {mean.mean():.3g} for the mean context."
    return Check(kept.value, kept.margin()), note


def _divergence(pair: Pair, checkpoint: str, prompts: pd.DataFrame, shift: Array) -> Array:
    from mapdiff.models.checkpoint import Edit

    model, encoded = pair.checkpoints[checkpoint], [pair.prompter.encode(m) for m in prompts.messages]
    divergence = np.empty(len(encoded))
    for batch in pair.batches(encoded):
        prefix, nothing = model.prefill([encoded[i] for i in batch]), [()] * len(batch)
        true, edited = (
            model.log_probabilities(prefix, nothing, e)[:, 0] for e in (None, Edit(shift[batch], False))
        )
        divergence[batch] = (np.exp(true) * (true - edited)).sum(1)
    return divergence
