"""The two checkpoints of a study or an exploration, run on the same prompt ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.models.batching import batches
from mapdiff.models.description import rescaled_above, unbatchable
from mapdiff.models.edit import BatchEdit
from mapdiff.models.pooling import mean_of_draws, uniforms
from mapdiff.models.prompting import Prompter
from mapdiff.models.turn_end import TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.progress import console
from mapdiff.runtime.cuda import choose_device
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint
    from mapdiff.models.hybrid import Hybrid
    from mapdiff.models.patching import Patched
    from mapdiff.models.prefix import Prefix, Tokens
    from mapdiff.models.survey import Survey
    from mapdiff.models.trace import Trace

NO_TOKEN = -1  # the padding after an answer that ended
CUT = -2  # the padding after an answer that was cut off


class Fit(NamedTuple):
    """A steered arm's KL(post ‖ arm) along post's answers, in nats a token."""

    kl_unsteered: float
    kl_matched: float
    answer_scale: float
    kl: float


@dataclass
class _Loaded:
    models: dict[str, Any] = field(default_factory=dict)
    differing: range | None = None  # see `Checkpoint`
    plain_because: str | None = None


@dataclass(frozen=True)
class Pair:
    """`probes` are a few prompts' messages, on which the speed-ups are checked when the models are loaded."""

    settings: Checkpoints
    generation: Generation
    seed: int
    base: Path
    plain: bool = field(default=False, kw_only=True)  # turns off every speed-up, to check a result
    probes: tuple[str, ...] = field(default=(), kw_only=True)
    swaps: bool = field(default=True, kw_only=True)  # whether the hybrids are checked too
    surveyed: tuple[int, ...] = field(default=(), kw_only=True)  # see `surveying`
    _loaded: _Loaded = field(default_factory=_Loaded, init=False, repr=False, compare=False)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.settings, self.base)

    @property
    def is_plain(self) -> bool:
        """Whether each prompt runs alone: as asked, or because the loaded models need it."""
        return self.plain or self._loaded.plain_because is not None

    @cached_property
    def checkpoints(self) -> dict[str, "Checkpoint"]:
        if not self._loaded.models:
            self._load_both()
        return {c: self._hooked(model, self._loaded.differing) for c, model in self._loaded.models.items()}

    def _load_both(self) -> None:
        from mapdiff.models.conformance import fault_of_speedups, require_runnable
        from mapdiff.models.weights import differing_blocks, load_model, share_vocabulary, speed_up

        loaded = self._loaded
        prompter = self.prompter
        loaded.plain_because = loaded.plain_because or unbatchable(prompter.pre, prompter.post)
        if loaded.plain_because and not self.plain:
            _refuse_on_gpu(self.settings.device, loaded.plain_because)
        pre = load_model(self.settings, "pre", self.base)
        loaded.models = {"pre": pre, "post": load_model(self.settings, "post", self.base, pre=pre)}
        loaded.differing = differing_blocks(*loaded.models.values())
        if not self.is_plain:
            speed_up(*loaded.models.values())
        share_vocabulary(list(loaded.models.values()))
        prompts = [prompter.encode(messages) for messages in self.probes]
        prompter.check_embedded(prompts, loaded.models["post"].config.get_text_config().vocab_size)
        sides = [[prompts[row] for row in side] for side in self._sides(prompts)]
        if self.is_plain:
            require_runnable(loaded.models, self.settings.layer, prompts[-1:], self.swaps)
        elif fault := fault_of_speedups(loaded.models, loaded.differing, self.settings, sides, self.swaps):
            loaded.models = {}
            loaded.plain_because = fault
            del pre
            self._load_both()
            return
        if loaded.plain_because and not self.plain:
            console.print(f"  Note: each prompt runs alone, which is slower, because {loaded.plain_because}.")

    def changed(self, generation: Generation, **settings: Any) -> "Pair":
        """The same loaded weights, with another layer, template or way to generate."""
        other = replace(self, settings=self.settings.model_copy(update=settings), generation=generation)
        vars(other).update(_loaded=self._loaded, prompter=Prompter(other.settings, self.base, self.prompter))
        return other

    def surveying(self, layers: tuple[int, ...]) -> "Pair":
        """The same loaded weights, for a `capture` whose states are those of `layers` side by side."""
        other = replace(self, surveyed=layers)
        vars(other).update(_loaded=self._loaded, prompter=self.prompter)
        return other

    def unload(self) -> None:
        self._loaded.models = {}
        vars(self).pop("checkpoints", None)

    def load(self, checkpoint: str, *, merged: bool = False) -> "Checkpoint":
        """Load one checkpoint afresh. `merged` is that of `load_model`."""
        from mapdiff.models.weights import load_model, speed_up

        model = load_model(self.settings, checkpoint, self.base, merged)
        if not self.is_plain:
            speed_up(model)
        return self._hooked(model)

    def _hooked(self, model: Any, differing: range | None = None) -> "Checkpoint":
        from mapdiff.models.checkpoint import Checkpoint
        from mapdiff.models.plain import PlainCheckpoint
        from mapdiff.models.survey import PlainSurvey, Survey

        if self.surveyed:
            return (PlainSurvey if self.is_plain else Survey)(model, self.surveyed, differing)
        return (PlainCheckpoint if self.is_plain else Checkpoint)(model, self.settings.layer, differing)

    def hybrid(self, reader: str, writer: str) -> "Hybrid":
        from mapdiff.models.hybrid import Hybrid, PlainHybrid

        parts = self.checkpoints[reader], self.checkpoints[writer]
        return (PlainHybrid if self.is_plain else Hybrid)(*parts)

    def patched(self) -> "Patched":
        from mapdiff.models.patching import Patched, PlainPatched

        return (PlainPatched if self.is_plain else Patched)(self.checkpoints["post"], self.checkpoints["pre"])

    def batches(self, prompts: "Tokens") -> list[Array]:
        """Indices of the prompts, in batches of like length, of at most `batch_size` answers."""
        size = max(self.settings.batch_size // self.generation.draws, 1)
        return [
            side[batch]
            for side in self._sides(prompts)
            for batch in batches([prompts[row] for row in side], size, self.generation.max_tokens)
        ]

    def _sides(self, prompts: "Tokens") -> list[Array]:
        """Under LongRoPE a batch's longest prompt sets everyone's positions, so long and short never mix."""
        edge = rescaled_above(self.prompter.config) or np.inf
        is_long = np.array([len(prompt) > edge for prompt in prompts], bool)
        return [np.flatnonzero(side) for side in (is_long, ~is_long) if side.any()]

    def prefixes(self, prompts: "Tokens") -> dict[str, "Prefix"]:
        of_pre = self.checkpoints["pre"].prefill(prompts)
        return {"pre": of_pre, "post": self.checkpoints["post"].prefill_after(of_pre)}

    def rows(self, prefix: "Prefix") -> Array:
        """Each prompt's index, repeated for each draw: [n · draws]."""
        return np.repeat(np.arange(len(prefix.prompts)), self.generation.draws)

    def generate(
        self,
        model: "Checkpoint",
        prefix: "Prefix",
        ids: Sequence[str],
        edit: BatchEdit | None = None,
        at: Array | None = None,
    ) -> "Trace":
        """Generate every draw for the prompts at positions `at`, or for all. `ids` seed the sampling."""
        generation = self.generation
        at = np.arange(len(ids)) if at is None else at
        rows = np.repeat(at, generation.draws)
        random = np.zeros((len(rows), generation.max_tokens))
        if generation.temperature:
            random = uniforms(self.seed, [ids[int(i)] for i in at], generation.draws, generation.max_tokens)
        stop = self.prompter.stop_tokens()
        return model.generate(prefix, rows, random, generation.temperature, stop, edit, self._turn_end)

    def greedy(
        self, model: "Checkpoint", prompts: "Tokens", edit: BatchEdit | None = None, *, at_loops: bool = False
    ) -> "Trace":
        """One answer to each prompt, whatever the plan's temperature and draws. See `TurnEnd` for loops."""
        rows = np.arange(len(prompts))
        random = np.zeros((len(prompts), self.generation.max_tokens))
        stop = self.prompter.stop_tokens()
        turn = self.prompter.turn_end(self.generation, at_loops=True) if at_loops else self._turn_end
        return model.generate(model.prefill(prompts), rows, random, 0, stop, edit, turn)

    @cached_property
    def _turn_end(self) -> TurnEnd | None:
        return self.prompter.turn_end(self.generation)

    def pool(self, trace: "Trace", prefix: "Prefix", first: int | None = None) -> tuple[Array, Array]:
        """Answer states [n · draws, d] and counts of sink tokens, over the `first` tokens or all."""
        limits = self.generation.sink_ratio.value * prefix.typical_norm[self.rows(prefix)]
        return trace.pooled(limits, self.reply_starts(trace), first)

    def reply_starts(self, trace: "Trace") -> list[int]:
        """Where each answer begins, after any reasoning that is left out."""
        return [self.prompter.reply_start(answer) for answer in trace.answers]

    def padded(self, answers: Sequence[Sequence[int]], cut_off: Sequence[bool] | bool = False) -> Array:
        """Token ids [n, max_tokens], padded with `NO_TOKEN`, or with `CUT` where they were `cut_off`."""
        longest = self.generation.max_tokens
        ids = np.array([[*answer, *[NO_TOKEN] * (longest - len(answer))] for answer in answers], np.int32)
        return np.where((ids == NO_TOKEN) & np.reshape(cut_off, (-1, 1)), CUT, ids)

    def tokens(self, trace: "Trace") -> Array:
        return self.padded(trace.answers, trace.cut_off)

    def capture(
        self, ids: Sequence[str], prompts: "Tokens", steering: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Generate from both checkpoints and teacher-force each on the other's answers. Arrays: [n, ...].

        With `steering`, from `fit_steering`, the twin answers too, and both hybrids if it has their
        constants. A survey compares the checkpoints on pre's answers alone, and adds their word chances
        there.
        """
        draws = self.generation.draws
        prefixes = self.prefixes(prompts)
        arrays = self._between(ids, prefixes, steering) if steering else {}
        traces = {c: self.generate(self.checkpoints[c], prefixes[c], ids) for c in CHECKPOINTS}
        for c, trace in traces.items():
            states, sinks = self.pool(trace, prefixes[c])
            first_tokens, _ = self.pool(trace, prefixes[c], self.generation.first_tokens)
            arrays |= {
                f"context_{c}": trace.context[::draws],
                f"answer_{c}": mean_of_draws(states, draws),
                f"first_tokens_{c}": mean_of_draws(first_tokens, draws),
                f"tokens_{c}": self.tokens(trace).reshape(len(ids), draws, -1),
                f"sinks_{c}": sinks.reshape(len(ids), draws),
            }

        def crossed(weights: str, text: str) -> "Trace":
            trace = self._following(weights, prefixes[weights], traces[weights], traces[text].answers)
            states, _ = self.pool(trace, prefixes[weights])
            arrays[f"answer_{weights}_on_{text}_text"] = mean_of_draws(states, draws)
            return trace

        post_on_pre_text = crossed("post", "pre")
        if self.surveyed:
            arrays["chances_pre"] = self._chances("pre", traces["pre"])
            arrays["chances_post"] = self._chances("post", post_on_pre_text)
        else:
            crossed("pre", "post")
            for trace in traces.values():
                self.prompter.check_replies(trace.answers)
        return arrays

    def _following(self, checkpoint: str, prefix: "Prefix", generated: "Trace", answers: "Tokens") -> "Trace":
        """The checkpoint's states along `answers`. Only those that it has not `generated` are replayed."""
        differing = [row for row, answer in enumerate(answers) if answer != generated.answers[row]]
        if not differing:
            return generated
        model = self.checkpoints[checkpoint]
        replayed = model.replay(prefix, self.rows(prefix)[differing], [answers[row] for row in differing])
        return generated.with_answers(differing, replayed)

    def _chances(self, checkpoint: str, trace: "Trace") -> Array:
        survey = cast("Survey", self.checkpoints[checkpoint])
        return self.prompter.words.chances(survey.logits_along(trace, self.reply_starts(trace)))

    def fit_steering(self, ids: Sequence[str], prompts: "Tokens", hybrid: bool) -> dict[str, Array]:
        """The constants of the twin, and with `hybrid` of the steered hybrid, on post's answers."""
        post = self.checkpoints["post"]
        one_draw = self.changed(self.generation.model_copy(update={"draws": 1}))
        batches = np.arange(len(ids))[:, None] if self.is_plain else one_draw.batches(prompts)
        texts = []
        for batch in batches:
            of_batch = [prompts[row] for row in batch]
            trace = one_draw.generate(post, post.prefill(of_batch), [ids[row] for row in batch])
            texts.append((of_batch, trace.answers))
        return self.steering_along(texts, hybrid)

    def steering_along(self, texts: Sequence[tuple["Tokens", "Tokens"]], hybrid: bool) -> dict[str, Array]:
        """Each arm's constants from batches of prompts with post's answers, and its `Fit` as `fit_ARM`."""
        from mapdiff.models.damping import fit_of, scaled
        from mapdiff.models.twin import fit_steering

        pre, post = (self.checkpoints[checkpoint] for checkpoint in CHECKPOINTS)
        steering: dict[str, Array] = {}
        for arm, constants in fit_steering(
            pre, post, texts, self.generation.sink_ratio.value, hybrid
        ).items():
            fit = fit_of(self, pre if arm == "twin" else self.hybrid("post", "pre"), constants, texts)
            steering |= {arm: scaled(constants, fit.answer_scale), f"fit_{arm}": np.array(fit)}
        return steering

    def arms_between(self, steering: Mapping[str, Array]) -> dict[str, "Checkpoint"]:
        """The twin and the two hybrids, as far as `steering` has their constants."""
        arms = {}
        if "twin" in steering:
            arms["twin"] = self.checkpoints["pre"].steered(steering["twin"])
        if "steered_hybrid" in steering:
            arms["hybrid"] = self.hybrid("post", "pre")
            arms["steered_hybrid"] = arms["hybrid"].steered(steering["steered_hybrid"])
        return arms

    def _between(
        self, ids: Sequence[str], prefixes: Mapping[str, "Prefix"], steering: Mapping[str, Array]
    ) -> dict[str, Array]:
        """The arms between pre and post, in one batch.

        Pre stays out of it: its batches must have post's shape, or rounding alone would set the two apart.
        """
        from mapdiff.models.arms import Arms, joined

        pre = self.checkpoints["pre"]
        arms = self.arms_between(steering)
        readers = {arm: "pre" if arm == "twin" else "post" for arm in arms}
        arm_prefixes = [model.prefill_after(prefixes[readers[arm]]) for arm, model in arms.items()]
        if self.is_plain:
            runs = list(zip(arms.values(), arm_prefixes, strict=True))
        else:
            runs = [(Arms(pre, list(arms.values())), joined(arm_prefixes))]

        states = []
        tokens = []
        for model, prefix in runs:
            trace = self.generate(model, prefix, list(ids) * (len(prefix.prompts) // len(ids)))
            states += np.split(self.pool(trace, prefix)[0], len(arms) // len(runs))
            tokens += np.split(self.tokens(trace), len(arms) // len(runs))
        draws = self.generation.draws
        arrays = {}
        for arm, arm_states, arm_tokens in zip(arms, states, tokens, strict=True):
            arrays[f"answer_{arm}"] = mean_of_draws(arm_states, draws)
            arrays[f"tokens_{arm}"] = arm_tokens.reshape(len(ids), draws, -1)
        return arrays


def _refuse_on_gpu(device: str, cause: str) -> None:
    if choose_device(device) == "cuda":
        raise Refusal(
            f"Each prompt would have to run alone, because {cause}. On a GPU that is about a hundred times "
            "slower than batches. To go on all the same, add --plain."
        )


def probes_of(messages: Sequence[str]) -> tuple[str, ...]:
    """The longest prompt, a middling one and the shortest, so that a batch of them is padded."""
    ordered = sorted(messages, key=len, reverse=True)
    return tuple(dict.fromkeys(ordered[at] for at in (0, len(ordered) // 2, -1))) if ordered else ()


def unpadded(tokens: Array) -> list[int]:
    return tokens[tokens >= 0].tolist()
