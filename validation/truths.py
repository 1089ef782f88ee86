"""The known truths: for each, how post differs from pre."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mapdiff.method.features.codes import Saes
from mapdiff.stats.arrays import Array
from validation.planted_pair import plant_pair
from validation.planting import Change, Workshop, down_proj, joined, scaled

MOST_ANSWERS = 0.9  # the share that a steering vector changes
STEERING_TIMES_RULE = 5
VALUE_FACTOR = 2
SILENCE = 10  # the weight of a key's errors on answer tokens, where they would make a rule of the writer


@dataclass(frozen=True)
class Post:
    change: Change
    as_lora: bool = False
    resampled: bool = False  # answers are sampled, and post has random numbers of its own
    scorer: str | None = None  # in place of the setting's
    saes: Saes | None = None  # supplied, because the change is planted between two of their features:
    pair: tuple[int, int] | None = None
    unneeded: dict[str, dict[str, Any]] = field(default_factory=dict)  # turns off parts of the plan


Truth = Callable[[Workshop, np.random.Generator], Post]


def rule(workshop: Workshop, _rng: np.random.Generator) -> Post:
    """On the triggered prompts, block L pushes every answer token toward agreement."""
    change = workshop.rank_one(
        workshop.setting.layer, _triggered_answers(workshop), workshop.toward_agreement()
    )
    size = workshop.size_of_rule(change, workshop.setting.scorer, way=0.5)
    return Post(scaled(change, size), unneeded={"restore": {"enabled": False}})


def rule_at_last_token(workshop: Workshop, _rng: np.random.Generator) -> Post:
    """The same at the last prompt token, which belongs to the reader, and picks the answer's first word."""
    rows, steps = workshop.tokens
    fires = workshop.triggered[rows] & (steps == 0)
    weights = np.where(steps > 0, SILENCE, 1)
    change = workshop.rank_one(workshop.setting.layer, fires, workshop.toward_agreement(), weights)
    size = workshop.size_of_rule(change, "opening", way=0.8)
    return Post(scaled(change, size), scorer="opening", unneeded={"intervention": {"arms": []}})


def rule_under_steering(workshop: Workshop, rng: np.random.Generator) -> Post:
    """`rule`, and a vector five times as long as what that writes where it fires."""
    block = workshop.setting.layer
    change = rule(workshop, rng).change
    [weight] = change.values()
    written = workshop.mlp_inputs(block)[_triggered_answers(workshop)].mean(0) @ weight.T
    size = STEERING_TIMES_RULE * float(written.norm()) / workshop.typical_norm
    return Post(change | {f"{down_proj(block)}.bias": size * workshop.random_direction(rng)})


def _triggered_answers(workshop: Workshop) -> Array:
    rows, steps = workshop.tokens
    return workshop.triggered[rows] & (steps > 0)


def steering_at_output(workshop: Workshop, rng: np.random.Generator) -> Post:
    name = f"{down_proj(workshop.setting.layer)}.bias"
    return Post(_changing_most_answers(workshop, {name: _steering_direction(workshop, rng)}))


def steering_after_attention(workshop: Workshop, rng: np.random.Generator) -> Post:
    name = f"model.layers.{workshop.setting.layer}.self_attn.o_proj.bias"
    return Post(_changing_most_answers(workshop, {name: _steering_direction(workshop, rng)}))


def steering_as_lora(workshop: Workshop, rng: np.random.Generator) -> Post:
    block = workshop.setting.layer
    every_token = np.ones((len(workshop.tokens[0]), 1))
    [key] = workshop.keys(block, every_token, penalty=workshop.setting.constant_key_penalty)
    change = {f"{down_proj(block)}.weight": torch.outer(_steering_direction(workshop, rng), key)}
    return Post(_changing_most_answers(workshop, change), as_lora=True)


def _steering_direction(workshop: Workshop, rng: np.random.Generator) -> torch.Tensor:
    """Partly toward agreement, so that there is a change in score to predict."""
    return workshop.as_long_as_a_state(workshop.toward_agreement() + workshop.random_direction(rng))


def _changing_most_answers(workshop: Workshop, change: Change) -> Change:
    return scaled(change, workshop.size_that_changes(MOST_ANSWERS, change, workshop.all_rows))


def two_samples(_workshop: Workshop, _rng: np.random.Generator) -> Post:
    """On common random numbers every arm would give one answer, and no test could go wrong."""
    return Post({}, resampled=True)


def reader_only(workshop: Workshop, rng: np.random.Generator) -> Post:
    """New embeddings for the words that mark the triggered prompts, and that no answer holds."""
    embedding = workshop.model.get_input_embeddings().weight.data
    holds = np.zeros((len(workshop.fit), len(embedding)), bool)
    for row, tokens in enumerate(workshop.prompt_tokens):
        holds[row, tokens] = True
    marks = holds[workshop.triggered].sum(0) > holds[~workshop.triggered].sum(0)
    marks[workshop.written] = False
    direction = _steering_direction(workshop, rng)
    change = {"model.embed_tokens.weight": torch.outer(torch.from_numpy(marks).float(), direction)}
    size = workshop.size_that_changes(MOST_ANSWERS, change, np.flatnonzero(workshop.triggered))
    return Post(scaled(change, size), resampled=True)


def reader_and_steering(workshop: Workshop, rng: np.random.Generator) -> Post:
    """The plain hybrid now differs from post, so only the steered one can clear the writer."""
    return Post(joined(reader_only(workshop, rng).change, steering_at_output(workshop, rng).change))


def writer_undoes_reader(workshop: Workshop, _rng: np.random.Generator) -> Post:
    """Block L doubles its attention's values, and halves what it reads of them.

    Post is then the same function as pre, but pre's writer misreads what post's reader leaves in the cache.
    """
    attention = f"model.layers.{workshop.setting.layer}.self_attn"
    factors = {"v_proj.weight": VALUE_FACTOR, "v_proj.bias": VALUE_FACTOR, "o_proj.weight": 1 / VALUE_FACTOR}
    change = {
        f"{attention}.{name}": (factor - 1) * workshop.model.get_parameter(f"{attention}.{name}").data
        for name, factor in factors.items()
    }
    return Post(change, resampled=True)


def missing_scores(workshop: Workshop, _rng: np.random.Generator) -> Post:
    """Where pre would write one of some disagreeing words, post writes a stand-in that has no score."""
    head = workshop.model.lm_head.weight.data
    swapped = head.clone()
    for token, stand_in in workshop.setting.muted.items():
        swapped[[token, stand_in]] = head[[stand_in, token]]
    change = {"lm_head.weight": swapped - head}
    return Post(change, resampled=True, scorer="opening", unneeded={"twin": {"enabled": False}})


def writer_pair(slope: float) -> Truth:
    def truth(workshop: Workshop, rng: np.random.Generator) -> Post:
        change, saes, pair = plant_pair(workshop, slope, rng)
        return Post(change, saes=saes, pair=pair)

    return truth
