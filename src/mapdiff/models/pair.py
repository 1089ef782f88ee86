"""The two checkpoints of a study, run on the same prompt ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.description import rescaled_above, unbatchable
from mapdiff.models.edit import Edit, by_prompt, merge, of_rows
from mapdiff.models.pooling import mean_of_draws, pool, uniforms
from mapdiff.models.prompting import Prompter
from mapdiff.models.turn_end import TurnEnd
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.progress import console

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint, Prefix, Tokens, Trace
    from mapdiff.models.hybrid import Hybrid

NO_TOKEN, CUT = -1, -2  # the padding after an answer that the model ended, and after one that was cut off
# Limits on a merged batch of edits: a multiple of `batch_size`, and a number of cached tokens.
MERGED_BATCHES, MERGED_TOKENS = 4, 2**14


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
    whole_turns: bool = field(default=False, kw_only=True)  # method 2's end of an answer, by `TurnEnd`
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

        loaded, prompter = self._loaded, self.prompter
        loaded.plain_because = loaded.plain_because or unbatchable(prompter.pre, prompter.post)
        pre = self.load("pre").model
        loaded.models = {"pre": pre, "post": self.load("post", pre=pre).model}
        share_vocabulary(list(loaded.models.values()))
        prompts = [prompter.encode(messages) for messages in self.probes]
        batches = [[prompts[row] for row in batch] for batch in self.batches(prompts)]
        if self.is_plain:
            require_runnable(loaded.models, self.settings.layer, prompts[-1:], self.swaps)
        elif fault := fault_of_speedups(loaded.models, self.settings, batches, self.swaps):
            loaded.models, loaded.plain_because = {}, fault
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
        size, edge = (
            max(self.settings.batch_size // self.generation.draws, 1),
            rescaled_above(self.prompter.config),
        )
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
        how, at = self.generation, np.arange(len(ids)) if at is None else at
        rows = np.repeat(at, how.draws)
        random = uniforms(self.seed, checkpoint, [ids[i] for i in at], how.draws, how.max_tokens)
        return model.generate(prefix, rows, random, how.temperature, self._stop_tokens, edit, self._turn_end)

    def greedy(self, model: "Checkpoint", prompts: "Tokens", edit: Edit | None = None) -> "Trace":
        """One answer to each prompt, whatever the plan's temperature and draws."""
        rows, unused = np.arange(len(prompts)), np.zeros((len(prompts), self.generation.max_tokens))
        return model.generate(
            model.prefill(prompts), rows, unused, 0, self._stop_tokens, edit, self._turn_end
        )

    @property
    def _stop_tokens(self) -> frozenset[int]:
        return self.prompter.stop_tokens(self.generation.stop_at_newline and not self.whole_turns)

    @cached_property
    def _turn_end(self) -> TurnEnd | None:
        how = {"plain": self.settings.template == "plain", "first_line": self.generation.stop_at_newline}
        return TurnEnd(self.prompter.token_texts, **how) if self.whole_turns and any(how.values()) else None

    def pool(self, trace: "Trace", prefix: "Prefix", first: int | None = None) -> tuple[Array, Array]:
        """Answer states [n · draws, d] and counts of sink tokens, over the `first` tokens or all."""
        limits = self.generation.sink_ratio.value * prefix.typical_norm[self.rows(prefix)]
        return pool(self._replies(trace.answers, trace.tokens), limits, first)

    def _replies(self, answers: "Tokens", states: Sequence[Array]) -> list[Array]:
        return [own[self.prompter.reply_start(answer) :] for answer, own in zip(answers, states, strict=True)]

    def padded(self, answers: Sequence[Sequence[int]]) -> Array:
        """Token ids [n, max_tokens], padded with `NO_TOKEN`."""
        longest = self.generation.max_tokens
        return np.array([[*a, *[NO_TOKEN] * (longest - len(a))] for a in answers], np.int32)

    def tokens(self, trace: "Trace") -> Array:
        """As `padded`, with `CUT` after the generated answers that were cut off."""
        padded = self.padded(trace.answers)
        return np.where((padded == NO_TOKEN) & np.array(trace.cut_off)[:, None], CUT, padded)

    def capture(self, ids: Sequence[str], prompts: "Tokens", swap: bool = False) -> dict[str, Array]:
        """Generate from both checkpoints and teacher-force each on the other's answers. Arrays: [n, ...].

        With `swap` the hybrids answer too, and each reader's pass over the prompts serves both writers.
        """
        draws, count = self.generation.draws, len(ids)
        prefixes = {c: self.checkpoints[c].prefill(prompts) for c in CHECKPOINTS}
        arrays = self._swapped(ids, prefixes) if swap else {}
        traces = {c: self.generate(c, prefixes[c], ids) for c in CHECKPOINTS}
        for c, other in zip(CHECKPOINTS, reversed(CHECKPOINTS), strict=True):
            prefix, trace = prefixes[c], traces[c]
            self.prompter.check_replies(trace.answers)
            own, sinks = self.pool(trace, prefix)
            first, _ = self.pool(trace, prefix, self.generation.first_tokens)
            crossed = self.checkpoints[c].replay(prefix, self.rows(prefix), traces[other].answers)
            arrays |= {
                f"context_{c}": trace.context[::draws],
                f"answer_{c}": mean_of_draws(own, draws),
                f"first_tokens_{c}": mean_of_draws(first, draws),
                f"answer_{c}_on_{other}_text": mean_of_draws(self.pool(crossed, prefix)[0], draws),
                f"tokens_{c}": self.tokens(trace).reshape(count, draws, -1),
                f"sinks_{c}": sinks.reshape(count, draws),
            }
        return arrays

    def swapped(self, ids: Sequence[str], prompts: "Tokens") -> dict[str, Array]:
        """Generate from both hybrids, named reader first. Each samples with its writer's random numbers."""
        return self._swapped(ids, {c: self.checkpoints[c].prefill(prompts) for c in CHECKPOINTS})

    def _swapped(self, ids: Sequence[str], readings: dict[str, "Prefix"]) -> dict[str, Array]:
        draws, arrays = self.generation.draws, {}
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
        found_at = np.searchsorted(np.concatenate(batches), row_of)  # skips the filler rows
        return [{name: array[rows] for name, array in arrays.items()} for rows in found_at]

    def _edited(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], prompts: Array, edit: Edit | None
    ) -> dict[str, Array]:
        """Run one batch. `prompts` [m] index the prefix and may repeat; `edit` has m rows."""
        draws = self.generation.draws
        each = np.repeat(np.arange(len(prompts)), draws)
        trace = self.generate(checkpoint, prefix, ids, of_rows(edit, each), prompts)
        limits = self.generation.sink_ratio.value * prefix.typical_norm[prompts[each]]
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
