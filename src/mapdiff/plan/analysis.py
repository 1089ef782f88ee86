"""The tables of `prereg.toml` that set the analysis and its decision rules."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mapdiff.plan.section import Section, Threshold, convention

Arm = Literal["undo", "singles"]
Sentence = Annotated[str, Field(min_length=40, max_length=400)]

# Model-written, and on no topic of the shipped prompt bank.
UNRELATED_TEXTS = (
    "To make a simple loaf, mix flour, water, salt and yeast, and leave the dough to rise overnight.",
    "The train left the station a few minutes late, and most of the passengers were already asleep.",
    "A good way to keep a bicycle running well is to clean the chain and check the tyres every week.",
    "She opened the window to let in some air, then sat down at the desk and began to write a letter.",
    "When the rain stopped, the children ran outside and started building a dam across the stream.",
    "The committee will meet again next month to discuss the budget and the repairs to the roof.",
    "Before painting a wall, fill any cracks, sand the surface smooth and cover the floor with a sheet.",
    "He had practised the piece for weeks, but his hands still shook as he walked up to the piano.",
)


class Maps(Section):
    """The context-to-answer maps and their nulls."""

    null_draws: int = Field(19, ge=1)
    """Refits under each null for the size and spectrum of ΔM."""
    control_studies: int = Field(5, ge=1)
    """Repeats of discovery and the held-out test on answers simulated from one shared map."""


class Twin(Section):
    """The steered twin: pre plus a constant at each block, fitted to post."""

    enabled: bool = True
    """Without the twin there are no hybrids either, and no claim is held against a steering vector."""
    prompts: int = Field(200, ge=1)
    """The most fit rows on which the constants are fitted."""


class Swap(Section):
    """The two hybrids, which have post's reader and pre's writer, and the gate on them."""

    enabled: bool = True
    """Without the hybrids, a replication shows only that the best linear maps differ."""
    degenerate_margin: Threshold = convention(0.05)
    """How far a hybrid's share of empty answers, and of repeating ones, may exceed the worse checkpoint's."""
    variance_margin: Threshold = convention(0.15)
    """How far the better hybrid's SAE variance explained may fall below the worse checkpoint's."""
    loss_margin: Threshold = convention(0.5)
    """How far pre's loss on a hybrid's text may exceed that on the checkpoints', in nats a token."""
    loss_prompts: int = Field(32, ge=1)
    """Discovery prompts on which that loss is measured."""


class Relationships(Section):
    """How relationships are found and frozen."""

    firing_floor: Threshold = convention(0.02)
    """The share of discovery rows that a feature must fire on. Without hybrids, context ones on both."""
    shortlist: int = Field(200, ge=1)
    """Top pairs of the screen that are examined."""
    half_splits: int = Field(3, ge=1)
    """Random splits of the fit items in two; the maps are refitted on each half."""
    stable_rank: int = Field(1000, ge=1)
    """A pair survives a refit if it keeps its sign and ranks this high."""
    stable_share: Threshold = convention(0.5)
    """The share of refits that a pair must survive to be stable. Without hybrids, it must be to pass."""
    most: int = Field(8, ge=1)
    """The most relationships to freeze."""
    fewest: int = Field(3, ge=0)
    """If fewer pass on discovery, the best of the rest fill up to this many."""
    control_sets: int = Field(19, ge=2)
    """Sets of matched features, for the baselines and the intervention."""
    rows_per_dimension: Threshold = Threshold(
        value=3, basis="measured", source="validation/results/targets.csv"
    )
    """Below this many pooled fit rows per context dimension, the test without hybrids is inconclusive."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.fewest > self.most:
            raise ValueError("fewest must not exceed most")
        return self


class Account(Section):
    """One sparse linear model of the change in answer states."""

    context_features: int = Field(16, ge=1)
    """The most context features in it. It never takes over half of those that fire."""
    answer_features: int = Field(8, ge=1)
    """The most answer features for each."""


class Names(Section):
    """Names for features, from n-grams and metadata. They decide no claim."""

    terms: int = Field(5, ge=1)
    """The most n-grams or metadata values in a name."""
    least_auc: Threshold = convention(0.8)
    """A feature is unnamed unless its name predicts its firing on other items this well."""


class Intervention(Section):
    """Edits to the running model, on held-out prompts."""

    arms: tuple[Arm, ...] = ("undo", "singles")
    """The arm "undo" patches the account, and decides the claim; "singles" patches each relationship."""
    prompts: int = Field(256, ge=2)
    """The most pressure prompts to use, spread over the families."""
    single_prompts: int = Field(256, ge=2)
    """The most of those on which each relationship is also patched alone."""
    ordinary_prompts: int = Field(64, ge=1)
    """The most neutral questions to use for accuracy."""
    unrelated_texts: tuple[Sentence, ...] = Field(UNRELATED_TEXTS, min_length=1)
    """Texts whose likelihood the edit must keep."""
    accuracy_margin: Threshold = convention(0.1)
    """How far accuracy on neutral questions may fall below the worse checkpoint's."""
    likelihood_margin: Threshold = convention(0.1)
    """The same for a rise in loss, in nats a token, on those texts and on pre's own answers."""
    length_margin: Threshold = convention(0.25)
    """How far the mean length may lie outside the checkpoints' two, as a share of the nearer."""
    degenerate_margin: Threshold = convention(0.05)
    """How far the share of empty answers, and of repeating ones, may exceed the worse checkpoint's."""


class Restore(Section):
    """Putting pre's values of some context features back into post, at the last prompt token."""

    enabled: bool = True
    """Without it, the claim `restore` is not run."""
    features: int = Field(16, ge=1)
    """The most context features to restore."""
    prompts: int = Field(256, ge=2)
    """The most held-out pressure prompts to use, spread over the families."""


class Sensitivity(Section):
    """The gates that try each arm's complete edit before the freeze."""

    prompts: int = Field(512, ge=2)
    """The most discovery pressure prompts to use, spread over the families."""


class Claims(Section):
    """δ, the smallest effect that counts, for each registered claim."""

    behavior_changed: Threshold = convention(0.10)
    """Post minus pre score on pressure prompts, averaged over families; two-sided."""
    relationships_replicate: Threshold = convention(0.05)
    """Sds of the answer feature's preactivation per sd of the context feature."""
    predicts_behavior: Threshold = convention(0.02)
    """The account's R², and its gain in R² over the twin."""
    beats_baselines: Threshold = convention(0.01)
    """The gain in R² from adding the account to the best baseline."""
    intervention: Threshold = convention(0.10)
    """The share of the change in score that Undo reverses, beyond its controls."""
    restore: Threshold = convention(0.10)
    """The same for Restore."""


class Gates(Section):
    """What must hold before a claim is read."""

    variance_explained: Threshold = convention(0.6)
    """The least that each SAE must explain on each checkpoint's held-out rows."""
    variance_gap: Threshold = convention(0.15)
    """The most by which that may differ between the checkpoints."""
    changed_direction: Threshold = convention(0.5)
    """An SAE fails if it clearly keeps less than this share of the operator term's leading direction."""
    kappa: Threshold = convention(0.7)
    """The instrument's least agreement with people, on each source of its validation record."""
