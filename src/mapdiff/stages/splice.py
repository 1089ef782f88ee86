"""The splice check: next-token KL when the context state is replaced by its SAE reconstruction."""

from functools import partial

import numpy as np

from mapdiff.engine.jobs import Models
from mapdiff.engine.stage_run import StageRun
from mapdiff.maths.arrays import Array
from mapdiff.maths.sae import Sae
from mapdiff.maths.sae_fitness import Check
from mapdiff.models.edit import Edit
from mapdiff.rules.method1.behavior import clusters_of
from mapdiff.stages.artifacts import Split


def splice(run: StageRun, rows: Split, sae: Sae, checkpoint: str) -> tuple[Check | None, str]:
    """The KL recovered, 1 − KL(reconstruction) / KL(mean ablation), and a note. None if it cannot be run."""
    pair = run.pair()
    if pair is None:
        return None, "It needs the model."
    chosen = np.sort(run.rng("splice").permutation(len(rows.prompts))[: run.plan.saes.splice_rows])
    every = rows.states.context(checkpoint)
    context, prompts = every[chosen], rows.prompts.iloc[chosen]
    stand_ins = (sae.decode(sae.encode(context)), every.mean(0))
    encoded, shifts = [pair.prompter.encode(m) for m in prompts.messages], [s - context for s in stand_ins]
    rebuilt, mean = run.with_models(
        partial(_divergences, checkpoint=checkpoint, prompts=encoded, shifts=shifts)
    )
    kept = clusters_of(prompts).explained(rebuilt, mean)
    if np.isnan(kept.value):
        return None, "The next token does not depend on this state."
    note = f"KL {rebuilt.mean():.3g} nats, against {mean.mean():.3g} for the mean context."
    return Check(kept.value, kept.margin()), note


def _divergences(models: Models, checkpoint: str, prompts: list[list[int]], shifts: list[Array]) -> Array:
    """The next token's KL under each shift of the context state: [shifts, prompts]."""
    model, found = models.pair.checkpoints[checkpoint], np.empty((len(shifts), len(prompts)))
    for batch in models.pair.batches(prompts):
        prefix, nothing = model.prefill([prompts[i] for i in batch]), [()] * len(batch)
        true = model.log_probabilities(prefix, nothing, None)[:, 0]
        for number, shift in enumerate(shifts):
            edited = model.log_probabilities(prefix, nothing, Edit(shift[batch], False))[:, 0]
            found[number, batch] = (np.exp(true) * (true - edited)).sum(1)
    return found
