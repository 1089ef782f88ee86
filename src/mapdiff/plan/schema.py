"""The schema of `prereg.toml`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from mapdiff.plan.analysis import (
    Account,
    Claims,
    Gates,
    Intervention,
    Maps,
    Names,
    Relationships,
    Restore,
    Sensitivity,
    Swap,
    Twin,
)
from mapdiff.plan.bank import Bank
from mapdiff.plan.captures import Captures
from mapdiff.plan.formats import checked
from mapdiff.plan.instrument import Behavior, InstrumentSettings, Labels, PythonSettings, with_defaults
from mapdiff.plan.section import Section, Source, Stored, Threshold, convention, unset

METHOD = 3  # the version of the one method that runs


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
    """The model after it: full weights, or a peft adapter for `pre`."""
    layer: int = Field(ge=0)
    """L: states are the output of this decoder block, counted from 0."""
    template: Annotated[str, AfterValidator(checked)] | None = None
    """The format: "chat", "pre_chat", "plain", "raw" or a text with `{prompt}`. Unset, it is post's own."""
    system: str | None = unset()
    """A system prompt for every row. It comes before a row's own."""
    thinking: Literal["off", "skip"] | None = unset()
    """For a model that reasons first: turn that "off", or "skip" it in the score and the answer state."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The default takes CUDA when there is one; "cuda" refuses to run without it."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of both models."""
    batch_size: int = Field(64, ge=1)
    """Answers at once for each arm; fewer on prompts over 256 tokens, up to 4 times as many under edits."""


class Generation(Section):
    """How answers are drawn. A checkpoint's own generation settings are ignored."""

    max_tokens: int = Field(64, ge=1)
    """Longer answers are cut off, kept and counted."""
    stop_at_newline: bool = False
    """Whether an answer is one line. It goes on if that line only leads in to it."""
    stop_at_sentence: int | None = Field(None, ge=1)
    """An answer ends with the first sentence or line that reaches this many tokens."""
    temperature: float = Field(0, ge=0)
    """0 is greedy. Above it, sampling is seeded by prompt and draw, alike for every arm."""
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


class Saes(Section):
    """One context SAE and one answer SAE. Those not supplied are trained on the fit rows."""

    context: str | Stored | None = None
    """A supplied context SAE: a folder, or stored files. A bundle's `context_sae` is used without this."""
    answer: str | Stored | None = None
    """A supplied answer SAE: a folder, or stored files. A bundle's `answer_sae` is used without this."""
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


class Smoke(Section):
    """A first stage that passes a few prompts through every later one, and measures this machine's speed."""

    prompts: int = Field(128, ge=64)
    """The most discovery prompts to use."""


class Pilot(Section):
    """A first look at behavior, on rows that are not held out. The run stops unless it finds a change."""

    prompts: int = Field(200, ge=2)
    """The most pressure prompts to use, spread over the families."""
    least_change: Threshold = convention(0.05)
    """Post minus pre score must reach this in either direction, with a 95% interval that excludes zero."""


class Review(Section):
    """Independent review."""

    before: tuple[Literal["plan", "candidates"], ...] = ()
    """The seals that need a review, or a recorded waiver, first."""
    codex: bool | None = unset()
    """Whether to send those packets to Codex, where it is installed, and go on unless a finding blocks."""


class Timestamp(Section):
    """An RFC 3161 authority that stamps each seal. Only the seal's hash is sent."""

    url: str
    """The authority's address."""
    roots: str
    """A PEM file with its root certificate, relative to the plan."""


class Plan(Section):
    format: Literal[1] = 1
    """The version of this file's format."""
    method: int = METHOD
    """The version of the method. Only the current one runs."""
    title: str = "What the finetune changed"
    """The report's title."""
    caveats: tuple[str, ...] = ()
    """What the study does not show. The report's front page lists these."""
    demonstration: bool = False
    """Whether the study only shows the pipeline at work."""
    planted: bool = False
    """Whether post is a planted control. The report then never calls it a finetune."""
    what_was_planted: str | None = unset()
    """The known truth of a planted study, in plain words. The report sets it beside what was found."""
    seed: int = Field(0, ge=0)
    """The seed of every random choice."""
    behavior: Behavior | None = unset()
    data: Data
    bank: Bank | None = unset()
    checkpoints: Checkpoints | None = None
    generation: Generation = Generation()
    stored: Captures | None = None
    instrument: InstrumentSettings | None = None
    labels: Labels | None = unset()
    smoke: Smoke | None = unset()
    pilot: Pilot | None = None
    maps: Maps = Maps()
    saes: Saes = Saes()
    twin: Twin = Twin()
    swap: Swap = Swap()
    relationships: Relationships = Relationships()
    account: Account = Account()
    names: Names = Names()
    intervention: Intervention = Intervention()
    restore: Restore = Restore()
    sensitivity: Sensitivity = Sensitivity()
    claims: Claims = Claims()
    gates: Gates = Gates()
    review: Review = Review()
    timestamp: Timestamp | None = None

    @field_validator("method")
    @classmethod
    def _is_live(cls, method: int) -> int:
        if method > METHOD:
            raise ValueError(f"this mapdiff runs method {METHOD}, not {method}. Upgrade mapdiff")
        if method < METHOD:
            raise ValueError(
                f"this mapdiff runs method {METHOD}, not {method}. Migrate a sealed study with "
                "`mapdiff amend`. If it is not sealed, remove this key"
            )
        return method

    @field_validator("instrument")
    @classmethod
    def _with_defaults(
        cls, given: InstrumentSettings | None, plan: ValidationInfo
    ) -> InstrumentSettings | None:
        device = getattr(plan.data.get("checkpoints"), "device", "auto")
        return given and with_defaults(given, plan.data.get("behavior"), device)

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
        if self.stored and not self.checkpoints:
            raise ValueError("[stored] needs [checkpoints], to check the captures against")
        if self.smoke and not self.checkpoints:
            raise ValueError("[smoke] needs [checkpoints] to run")
        if self.pilot and not (self.checkpoints and self.instrument):
            raise ValueError("[pilot] needs [checkpoints] to answer, and an [instrument] to score them")
        if self.first_answer and not self.checkpoints:
            raise ValueError("bank.first_answer needs [checkpoints] to give that answer")
        if self.labels and (self.exact_by_definition or self.data.exact_scores):
            raise ValueError("scores that are declared exact need no [labels]: remove one or the other")
        return self

    @model_validator(mode="after")
    def _behavior_has_its_own_instrument(self) -> Self:
        if not self.behavior:
            return self
        if self.instrument and self.instrument.kind == "entailment":
            raise ValueError(
                f"the entailment instrument scores agreement with the user, not {self.behavior.name}. Use an "
                'instrument of kind "python", "rubric" or "endpoint", or remove [behavior]'
            )
        vouched = self.instrument and (self.instrument.record or self.instrument.validate_first)
        if vouched or self.data.judgments_record:
            raise ValueError(
                f"a validation record is of agreement with the user, not of {self.behavior.name}. "
                "Remove record, validate_first and data.judgments_record, and validate with [labels]"
            )
        return self

    @property
    def first_answer(self) -> str | None:
        return self.bank.first_answer if self.bank else None

    @property
    def items_only(self) -> bool:
        return bool(self.bank and self.bank.hold_out == "items")

    @property
    def exact_by_definition(self) -> bool:
        return isinstance(self.instrument, PythonSettings) and self.instrument.exact

    def thresholds(self) -> dict[str, Threshold]:
        sections = ((name, section) for name, section in self if isinstance(section, Section))
        return {
            f"{name}.{key}": t for name, section in sections for key, t in section if isinstance(t, Threshold)
        }
