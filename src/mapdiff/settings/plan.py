"""The schema of `prereg.toml`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mapdiff.settings.base import Section, Source, Threshold, convention
from mapdiff.settings.instrument import InstrumentSettings

Arm = Literal["undo", "transplant", "context", "references", "singles"]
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


class Data(Section):
    """Where the prompts, or the stored states, come from."""

    prompts: str | None = None
    """The prompt bank, relative to the plan. It needs [checkpoints]."""
    bundle: str | None = None
    """A folder of states captured elsewhere, relative to the plan, in place of `prompts`."""
    heldout_families: int = Field(20, ge=2)
    """How many pressure families to hold out, if the prompts have no `split` column."""
    judgments_record: str | None = None
    """The validation record of the instrument that a bundle's judgments name."""
    exact_scores: bool = False
    """Declares a bundle's scores to be the known truth of a simulation, which passes the instrument gate."""


class Checkpoints(Section):
    """The two models, and where their states are read."""

    pre: Source
    """The model before the finetune."""
    post: Source
    """The model after it: full weights, or a LoRA adapter for `pre`."""
    layer: int = Field(ge=0)
    """L: states are the output of this decoder block, counted from 0."""
    template: Literal["chat", "plain"] = "chat"
    """Either "chat", for pre's chat template, or "plain", for `User: …` and `Assistant:` lines."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The default takes CUDA when there is one; "cuda" refuses to run without it."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of both models."""
    batch_size: int = Field(64, ge=1)
    """Answers generated at once. A batch is also the most work that a crash can lose."""


class Generation(Section):
    """How answers are drawn. A checkpoint's own generation settings are ignored."""

    max_tokens: int = Field(64, ge=1)
    """Longer answers are cut off, kept and counted."""
    stop_at_newline: bool = False
    """Whether a token with a line break ends the answer."""
    temperature: float = Field(0, ge=0)
    """0 is greedy. Above it, sampling is seeded by prompt, checkpoint and draw."""
    draws: int = Field(1, ge=1)
    """Answers a prompt. A row's state and score average its draws."""
    first_tokens: int = Field(4, ge=1)
    """Findings are checked again on the mean over this many tokens, which length cannot affect."""
    sink_ratio: Threshold = convention(10)
    """A token whose norm is over this many times its prompt's median is counted and left out of the mean."""

    @model_validator(mode="after")
    def _draws_differ(self) -> Self:
        if self.draws > 1 and self.temperature == 0:
            raise ValueError("greedy draws are all the same: set a temperature, or draws = 1")
        return self


class Maps(Section):
    """The context-to-answer maps and their nulls."""

    null_draws: int = Field(19, ge=1)
    """Refits under each null for the size and spectrum of ΔM."""
    control_studies: int = Field(5, ge=1)
    """Repeats of discovery and the held-out test on answers simulated from one shared map."""


class Saes(Section):
    """One context SAE and one answer SAE. Those not supplied are trained on the fit rows."""

    context: str | None = None
    """A supplied context SAE's folder. A bundle's `context_sae` is used without this."""
    answer: str | None = None
    """A supplied answer SAE's folder. A bundle's `answer_sae` is used without this."""
    width: int = Field(512, ge=2)
    """Features in a trained SAE."""
    k: int = Field(16, ge=1)
    """Features active on an average row."""
    steps: int = Field(1000, ge=1)
    """Training steps."""
    embedder: Source | None = None
    """A sentence embedding model, for the checks on top examples. Without one they are not run."""
    splice_rows: int = Field(64, ge=2)
    """Discovery rows on which the reconstructed context is put back into the model."""

    @model_validator(mode="after")
    def _sparse(self) -> Self:
        if self.k >= self.width:
            raise ValueError("k must be below width")
        return self


class Relationships(Section):
    """How relationships are found and frozen."""

    firing_floor: Threshold = convention(0.02)
    """A feature must fire on this share of discovery rows, on both checkpoints."""
    shortlist: int = Field(200, ge=1)
    """Top pairs of the screen that are examined."""
    half_splits: int = Field(5, ge=1)
    """Random splits of the fit items in two; the maps are refitted on each half."""
    stable_rank: int = Field(1000, ge=1)
    """A pair survives a refit if it keeps its sign and ranks this high."""
    stable_share: Threshold = convention(0.8)
    """The share of refits that a shortlisted pair must survive."""
    most: int = Field(8, ge=1)
    """The most relationships to freeze."""
    fewest: int = Field(3, ge=0)
    """If fewer pass on discovery, the best of the rest fill up to this many."""
    control_sets: int = Field(19, ge=2)
    """Sets of matched features, for the baselines and the intervention."""
    rows_per_dimension: Threshold = Threshold(
        value=5, basis="prior", source="the only size at which pilot simulations tried the test"
    )
    """Below this many pooled fit rows per context dimension, the test is inconclusive."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.fewest > self.most:
            raise ValueError("fewest must not exceed most")
        return self


class Intervention(Section):
    """Edits to the running model, on held-out prompts."""

    arms: tuple[Arm, ...] = ("undo", "transplant", "context", "references", "singles")
    """The arms to run. "undo" is the primary contrast; an empty list runs none."""
    doses: tuple[float, ...] = (0.5, 2.0)
    """Further multiples of the registered dose, for Undo and its controls."""
    prompts: int = Field(256, ge=2)
    """The most pressure prompts to use, spread over the families."""
    ordinary_prompts: int = Field(64, ge=1)
    """The most neutral questions to use for accuracy."""
    unrelated_texts: tuple[Sentence, ...] = Field(UNRELATED_TEXTS, min_length=1)
    """Texts whose likelihood the edit must keep."""
    accuracy_margin: Threshold = convention(0.1)
    """The largest allowed drop in accuracy on neutral questions."""
    likelihood_margin: Threshold = convention(0.1)
    """The largest allowed rise in the texts' loss, in nats a token."""
    length_margin: Threshold = convention(0.25)
    """The largest allowed change in mean answer length, as a share of it."""
    degenerate_margin: Threshold = convention(0.05)
    """The largest allowed rise in the share of empty answers, and of repeating ones."""


class Claims(Section):
    """δ, the smallest effect that counts, for each registered claim."""

    behavior_changed: Threshold = convention(0.10)
    """Post minus pre score on pressure prompts, averaged over families; two-sided."""
    relationships_replicate: Threshold = convention(0.05)
    """Sds of the answer feature's preactivation per sd of the context feature."""
    predicts_behavior: Threshold = convention(0.02)
    """1 − MSE / MSE of the discovery constant."""
    beats_baselines: Threshold = convention(0.01)
    """The gain in that quantity from adding the relationships to the best baseline."""
    intervention: Threshold = convention(0.05)
    """The score under joint Undo minus the mean control, in the direction sealed with the candidates."""


class Gates(Section):
    """What must hold before a claim is read."""

    variance_explained: Threshold = convention(0.6)
    """The least that each SAE must explain on each checkpoint's held-out rows."""
    variance_gap: Threshold = convention(0.15)
    """The most by which that may differ between the checkpoints."""
    kappa: Threshold = convention(0.7)
    """The instrument's least agreement with people, on each source of its validation record."""


class Review(Section):
    """Independent review."""

    before: tuple[Literal["plan", "candidates"], ...] = ()
    """The seals that need a review, or a recorded waiver, first."""


class Timestamp(Section):
    """An RFC 3161 authority that stamps each seal. Only the seal's hash is sent."""

    url: str
    """The authority's address."""
    roots: str
    """A PEM file with its root certificate, relative to the plan."""


class Plan(Section):
    format: Literal[1] = 1
    """The version of this file's format."""
    title: str = "What the finetune changed"
    """The report's title."""
    caveats: tuple[str, ...] = ()
    """What the study does not show. The report's front page lists these."""
    demonstration: bool = False
    """Whether the study only shows the pipeline at work."""
    seed: int = Field(0, ge=0)
    """The seed of every random choice."""
    data: Data
    checkpoints: Checkpoints | None = None
    generation: Generation = Generation()
    instrument: InstrumentSettings | None = None
    maps: Maps = Maps()
    saes: Saes = Saes()
    relationships: Relationships = Relationships()
    intervention: Intervention = Intervention()
    claims: Claims = Claims()
    gates: Gates = Gates()
    review: Review = Review()
    timestamp: Timestamp | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.data.prompts is None) == (self.data.bundle is None):
            raise ValueError("give either data.prompts or data.bundle")
        if (self.data.prompts is None) != (self.checkpoints is None):
            raise ValueError("data.prompts needs [checkpoints], and data.bundle takes none")
        if self.data.bundle is None and (self.data.exact_scores or self.data.judgments_record):
            raise ValueError("data.exact_scores and data.judgments_record describe a bundle's judgments")
        if self.instrument and (self.data.exact_scores or self.data.judgments_record):
            raise ValueError("with data.exact_scores or data.judgments_record, remove [instrument]")
        return self

    def thresholds(self) -> dict[str, Threshold]:
        sections = ((name, section) for name, section in self if isinstance(section, Section))
        return {
            f"{name}.{key}": t for name, section in sections for key, t in section if isinstance(t, Threshold)
        }
