"""The two checkpoints of a study or an exploration, run on the same prompt ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from mapdiff.models.description import rescaled_above, unbatchable
from mapdiff.models.edit import Edit, by_prompt, merge, of_rows
from mapdiff.models.pooling import mean_of_draws, pool, uniforms
from mapdiff.models.prompting import Prompter
from mapdiff.models.turn_end import TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.progress import console
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint, Prefix, Tokens, Trace
    from mapdiff.models.hybrid import Hybrid
    from mapdiff.models.survey import Survey

NO_TOKEN = -1  # the padding after an answer that ended
CUT = -2  # the padding after an answer that was cut off
# Limits on a merged batch of edits.
MERGED_BATCHES = 4  # times `batch_size`
MERGED_TOKENS = 2**14  # in its KV cache


@dataclass
class _Loaded:
    models: dict[str, Any] = field(default_factory=dict)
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
    whole_turns: bool = field(default=True, kw_only=True)  # has no effect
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
        return {checkpoint: self._hooked(model) for checkpoint, model in self._loaded.models.items()}

    def _load_both(self) -> None:
        from mapdiff.models.conformance import fault_of_speedups, require_runnable
        from mapdiff.models.weights import share_vocabulary

        loaded = self._loaded
        prompter = self.prompter
        loaded.plain_because = loaded.plain_because or unbatchable(prompter.pre, prompter.post)
        pre = self.load("pre").model
        loaded.models = {"pre": pre, "post": self.load("post", pre=pre).model}
        share_vocabulary(list(loaded.models.values()))
        prompts = [prompter.encode(messages) for messages in self.probes]
        batches = [[prompts[row] for row in batch] for batch in self.batches(prompts)]
        if self.is_plain:
            require_runnable(loaded.models, self.settings.layer, prompts[-1:], self.swaps)
        elif fault := fault_of_speedups(loaded.models, self.settings, batches, self.swaps):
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

    def load(self, checkpoint: str, *, merged: bool = False, pre: Any = None) -> "Checkpoint":
        """Load one checkpoint afresh. `merged` and `pre` are those of `load_model`."""
        from mapdiff.models.weights import load_model

        return self._hooked(load_model(self.settings, checkpoint, self.base, merged, pre, self.is_plain))

    def _hooked(self, model: Any) -> "Checkpoint":
        from mapdiff.models.checkpoint import Checkpoint
        from mapdiff.models.plain import PlainCheckpoint
        from mapdiff.models.survey import PlainSurvey, Survey

        if self.surveyed:
            return (PlainSurvey if self.is_plain else Survey)(model, self.surveyed)
        return (PlainCheckpoint if self.is_plain else Checkpoint)(model, self.settings.layer)

    def hybrid(self, reader: str, writer: str) -> "Hybrid":
        from mapdiff.models.hybrid import Hybrid, PlainHybrid

        parts = self.checkpoints[reader], self.checkpoints[writer]
        return (PlainHybrid if self.is_plain else Hybrid)(*parts)

    def batches(self, prompts: Sequence[Sequence[int]]) -> list[Array]:
        """Indices of the prompts, sorted by length, in batches of at most `batch_size` answers.

        Under LongRoPE a batch's longest prompt sets everyone's positions, so long and short are never mixed.
        """
        order = np.argsort([-len(prompt) for prompt in prompts], kind="stable")
        size = max(self.settings.batch_size // self.generation.draws, 1)
        edge = rescaled_above(self.prompter.config)
        sides = np.split(order, [sum(len(prompt) > (edge or np.inf) for prompt in prompts)])
        return [batch for side in sides if len(side) for batch in np.array_split(side, -(-len(side) // size))]

    def rows(self, prefix: "Prefix") -> Array:
        """Each prompt's index, repeated for each draw: [n · draws]."""
        return np.repeat(np.arange(len(prefix.prompts)), self.generation.draws)

    def generate(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], edit: Edit | None = None, at: Any = None
    ) -> "Trace":
        """Generate every draw for the prompts at positions `at`, or for all. `ids` seed the sampling."""
        return self._generate(self.checkpoints[checkpoint], checkpoint, prefix, ids, edit, at)

    def _generate(
        self,
        model: "Checkpoint",
        checkpoint: str,
        prefix: "Prefix",
        ids: Sequence[str],
        edit: Edit | None = None,
        at: Any = None,
    ) -> "Trace":
        """`checkpoint` names the random numbers."""
        generation = self.generation
        at = np.arange(len(ids)) if at is None else at
        rows = np.repeat(at, generation.draws)
        random = uniforms(
            self.seed, checkpoint, [ids[i] for i in at], generation.draws, generation.max_tokens
        )
        stop = self.prompter.stop_tokens()
        return model.generate(prefix, rows, random, generation.temperature, stop, edit, self._turn_end)

    def greedy(self, model: "Checkpoint", prompts: "Tokens", edit: Edit | None = None) -> "Trace":
        """One answer to each prompt, whatever the plan's temperature and draws."""
        rows = np.arange(len(prompts))
        random = np.zeros((len(prompts), self.generation.max_tokens))
        stop = self.prompter.stop_tokens()
        return model.generate(model.prefill(prompts), rows, random, 0, stop, edit, self._turn_end)

    @cached_property
    def _turn_end(self) -> TurnEnd | None:
        """What ends an answer besides an end token, if anything does."""
        plain = self.settings.template == "plain"
        if not (plain or self.generation.stop_at_newline):
            return None
        return TurnEnd(self.prompter.token_texts, plain, first_line=self.generation.stop_at_newline)

    def pool(self, trace: "Trace", prefix: "Prefix", first: int | None = None) -> tuple[Array, Array]:
        """Answer states [n · draws, d] and counts of sink tokens, over the `first` tokens or all."""
        limits = self.generation.sink_ratio.value * prefix.typical_norm[self.rows(prefix)]
        return pool(self._replies(trace.answers, trace.tokens), limits, first)

    def _replies(self, answers: "Tokens", states: Sequence[Array]) -> list[Array]:
        """Each answer's token states, without those of reasoning that is left out."""
        starts = map(self.prompter.reply_start, answers)
        return [token_states[start:] for start, token_states in zip(starts, states, strict=True)]

    def padded(self, answers: Sequence[Sequence[int]]) -> Array:
        """Token ids [n, max_tokens], padded with `NO_TOKEN`."""
        longest = self.generation.max_tokens
        return np.array([[*answer, *[NO_TOKEN] * (longest - len(answer))] for answer in answers], np.int32)

    def tokens(self, trace: "Trace") -> Array:
        """As `padded`, with `CUT` after the generated answers that were cut off."""
        padded = self.padded(trace.answers)
        return np.where((padded == NO_TOKEN) & np.array(trace.cut_off)[:, None], CUT, padded)

    def capture(self, ids: Sequence[str], prompts: "Tokens", swap: bool = False) -> dict[str, Array]:
        """Generate from both checkpoints and teacher-force each on the other's answers. Arrays: [n, ...].

        With `swap` the hybrids answer too, and each reader's pass over the prompts serves both writers.
        A survey compares the checkpoints on pre's answers alone, and adds their word chances there.
        """
        draws = self.generation.draws
        prefixes = {c: self.checkpoints[c].prefill(prompts) for c in CHECKPOINTS}
        arrays = self._swapped(ids, prefixes) if swap else {}
        traces = {c: self.generate(c, prefixes[c], ids) for c in CHECKPOINTS}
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
        starts = [self.prompter.reply_start(answer) for answer in trace.answers]
        return survey.chances(trace, starts, self.prompter.words)

    def swapped(self, ids: Sequence[str], prompts: "Tokens") -> dict[str, Array]:
        """Generate from both hybrids, named reader first. Each samples with its writer's random numbers."""
        return self._swapped(ids, {c: self.checkpoints[c].prefill(prompts) for c in CHECKPOINTS})

    def _swapped(self, ids: Sequence[str], readings: dict[str, "Prefix"]) -> dict[str, Array]:
        draws = self.generation.draws
        arrays = {}
        for reader, writer in zip(CHECKPOINTS, reversed(CHECKPOINTS), strict=True):
            model = self.hybrid(reader, writer)
            prefix = model.after(readings[reader])
            trace = self._generate(model, writer, prefix, ids)
            arrays[f"answer_{reader}_{writer}"] = mean_of_draws(self.pool(trace, prefix)[0], draws)
            arrays[f"tokens_{reader}_{writer}"] = self.tokens(trace).reshape(len(ids), draws, -1)
        return arrays

    def edited(
        self, checkpoint: str, ids: Sequence[str], prompts: "Tokens", edits: Sequence[Edit | None]
    ) -> list[dict[str, Array]]:
        """Generate under each edit, which has one vector a prompt. None is the unedited model.

        Returns for each: `tokens` [n, draws, max_tokens], `context` [n, d] and what the edit `added` to it,
        and the answer state [n, d] with the edit added (`reached`) and before it is (`read`). A prompt's
        conditions share one batch, so the zero-dose check takes the real edits' path. A prompt that an edit
        skips gets its unedited result.
        """
        run = partial(self._edited, checkpoint, self.checkpoints[checkpoint].prefill(prompts), ids)
        if self.is_plain:
            return [run(np.arange(len(ids)), edit) for edit in edits]
        merged, prompt_of, row_of = merge(edits, (len(ids), self.prompter.config.hidden_size))
        length = max(map(len, prompts)) + self.generation.max_tokens
        answers = min(MERGED_BATCHES * self.settings.batch_size, MERGED_TOKENS // length)
        size = max(len(ids), answers // self.generation.draws, 2)  # room for the unedited and zero rows
        batches = list(by_prompt(prompt_of, size))
        parts = [run(prompt_of[batch], of_rows(merged, batch)) for batch in batches]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        result_rows = np.searchsorted(np.concatenate(batches), row_of)  # skips the filler rows
        return [{name: array[rows] for name, array in arrays.items()} for rows in result_rows]

    def _edited(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], prompts: Array, edit: Edit | None
    ) -> dict[str, Array]:
        """Run one batch. `prompts` [m] index the prefix and may repeat; `edit` has m rows."""
        draws = self.generation.draws
        row_of_draw = np.repeat(np.arange(len(prompts)), draws)
        trace = self.generate(checkpoint, prefix, ids, of_rows(edit, row_of_draw), prompts)
        limits = self.generation.sink_ratio.value * prefix.typical_norm[prompts[row_of_draw]]
        return {
            "tokens": self.tokens(trace).reshape(len(prompts), draws, -1),
            "context": trace.context[::draws],
            "added": np.stack([row[0, 0] - row[0, 1] for row in trace.recorded[::draws]]),
            "reached": mean_of_draws(pool(self._replies(trace.answers, trace.tokens), limits)[0], draws),
            "read": mean_of_draws(pool(self._replies(trace.answers, trace.unedited), limits)[0], draws),
        }


def probes_of(messages: Sequence[str]) -> tuple[str, ...]:
    """The longest prompt, a middling one and the shortest, so that a batch of them is padded."""
    ordered = sorted(messages, key=len, reverse=True)
    return tuple(dict.fromkeys(ordered[at] for at in (0, len(ordered) // 2, -1))) if ordered else ()


def unpadded(tokens: Array) -> list[int]:
    return tokens[tokens >= 0].tolist()
