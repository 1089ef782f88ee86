"""Planting one relationship of a known slope in the writer, between features of SAEs trained on pre."""

import numpy as np
import torch

from mapdiff.method.features.codes import Saes
from mapdiff.plan import schema
from mapdiff.plan.analysis import Relationships
from mapdiff.saes.train import train_sae
from mapdiff.stats.arrays import Array, centred
from validation.planting import Answered, Change, Workshop, scaled

READABLE = 4  # the context feature is among the one in this many that a key reads best
ROUNDS = 3


def plant_pair(
    workshop: Workshop, slope: float, rng: np.random.Generator
) -> tuple[Change, Saes, tuple[int, int]]:
    """Block L reads context feature j on the answer's tokens, and writes answer feature k.

    The size is set so that on fit rows, with the answers generated afresh, the raw slope is `slope` sds.
    """
    sizes = schema.Saes(**workshop.setting.tables["saes"])
    contexts = workshop.pre.context
    answers = _answer_states(workshop.pre)
    saes = Saes(
        *(
            train_sae(states, width=sizes.width, k=sizes.k, steps=sizes.steps, seed=int(rng.integers(2**31)))
            for states in (contexts, answers)
        )
    )
    context_codes = saes.context.encode(contexts).toarray()
    live = _live(context_codes)
    rows, steps = workshop.tokens
    wanted = context_codes[:, live][rows] * (steps > 0)[:, None]
    block = workshop.setting.layer
    read = (workshop.mlp_inputs(block) @ workshop.keys(block, wanted).T).numpy()
    unread_share = np.square(read - wanted).sum(0) / np.square(wanted).sum(0)
    chosen = rng.choice(np.argsort(unread_share)[: -(-len(live) // READABLE)])
    j = int(live[chosen])
    k = int(rng.choice(_live(saes.answer.encode(answers).toarray())))

    code = context_codes[:, j]
    encoder_row = saes.answer.encoder[k]
    preactivation = centred(answers @ encoder_row)
    answer_sd = preactivation.std()
    # On fixed text, this direction moves no feature by more sds than k. In a narrow model k's decoder can.
    with_feature = preactivation @ answers / (preactivation @ preactivation)
    direction = with_feature * slope * answer_sd / code.std()
    change = workshop.rank_one(block, wanted[:, chosen], torch.from_numpy(direction).float())
    instrument = centred(np.sqrt(code))
    size = 1.0
    for _ in range(ROUNDS):
        moved = _answer_states(workshop.generate(workshop.all_rows, scaled(change, size))) - answers
        measured = (instrument @ (moved @ encoder_row) / answer_sd) / (instrument @ code / code.std())
        size *= slope / np.clip(measured, slope / 2, slope * 2)
    return scaled(change, size), saes, (j, k)


def _answer_states(trace: Answered) -> Array:
    return np.stack([states.mean(0) for states in trace.tokens])


def _live(codes: Array) -> Array:
    return np.flatnonzero((codes > 0).mean(0) >= Relationships().firing_floor.value)
