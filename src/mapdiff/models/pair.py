"""The two checkpoints of a study, run on the same prompt ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mapdiff.maths.arrays import Array
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.edit import Edit, by_prompt, merge, of_rows
from mapdiff.models.pooling import mean_of_draws, pool, uniforms
from mapdiff.models.prompting import Prompter
from mapdiff.plan.schema import Checkpoints, Generation

if TYPE_CHECKING:
    from mapdiff.models.checkpoint import Checkpoint, Prefix, Tokens, Trace

NO_TOKEN = -1
# Edits run together in a larger batch, of at most this many usual ones and this many cached tokens.
MERGED_BATCHES, MERGED_TOKENS = 4, 2**14


@dataclass(frozen=True)
class Pair:
    settings: Checkpoints
    generation: Generation
    seed: int
    base: Path
    plain: bool = field(default=False, kw_only=True)  # turns off every speed-up, to check a result

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.settings, self.base)

    @cached_property
    def checkpoints(self) -> dict[str, "Checkpoint"]:
        pre = self.load("pre")
        return {"pre": pre, "post": self.load("post", pre=pre.model)}

    def load(self, checkpoint: str, *, merged: bool = False, pre: Any = None) -> "Checkpoint":
        """Load one checkpoint afresh. `merged` and `pre` are those of `load_model`."""
        from mapdiff.models.checkpoint import Checkpoint
        from mapdiff.models.plain import PlainCheckpoint
        from mapdiff.models.weights import load_model

        model = load_model(self.settings, checkpoint, self.base, merged, pre=pre, prepack=not self.plain)
        return (PlainCheckpoint if self.plain else Checkpoint)(model, self.settings.layer)

    def batches(self, prompts: Sequence[Sequence[int]]) -> list[Array]:
        """Positions of prompts of like length, with at most `batch_size` answers a batch."""
        order = np.argsort([-len(prompt) for prompt in prompts], kind="stable")
        size = max(self.settings.batch_size // self.generation.draws, 1)
        return np.array_split(order, -(-len(order) // size)) if len(order) else []

    def rows(self, prefix: "Prefix") -> Array:
        """Each prompt's position, once for each draw."""
        return np.repeat(np.arange(len(prefix.prompts)), self.generation.draws)

    def generate(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], edit: Edit | None = None
    ) -> "Trace":
        """Every draw for the prompts named `ids`. An edit changes no random number."""
        return self._generate(checkpoint, prefix, ids, self.rows(prefix), edit)

    def _generate(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], rows: Array, edit: Edit | None
    ) -> "Trace":
        how = self.generation
        random = uniforms(self.seed, checkpoint, ids, how.draws, how.max_tokens)
        stop = self.prompter.stop_tokens(how.stop_at_newline)
        return self.checkpoints[checkpoint].generate(prefix, rows, random, how.temperature, stop, edit)

    def pool(self, trace: "Trace", prefix: "Prefix", first: int | None = None) -> tuple[Array, Array]:
        """Each answer's state and its count of sinks."""
        return pool(
            trace.tokens, self.generation.sink_ratio.value * prefix.typical_norm[self.rows(prefix)], first
        )

    def padded(self, answers: Sequence[Sequence[int]]) -> Array:
        return np.array(
            [[*a, *[NO_TOKEN] * (self.generation.max_tokens - len(a))] for a in answers], np.int32
        )

    def capture(self, ids: Sequence[str], prompts: Sequence[Sequence[int]]) -> dict[str, Array]:
        """Both checkpoints' answers and all four weight × text cells. Every array has a row a prompt."""
        draws, count = self.generation.draws, len(ids)
        prefixes = {c: self.checkpoints[c].prefill(prompts) for c in CHECKPOINTS}
        traces = {c: self.generate(c, prefixes[c], ids) for c in CHECKPOINTS}
        arrays: dict[str, Array] = {}
        for c, other in zip(CHECKPOINTS, reversed(CHECKPOINTS), strict=True):
            prefix, trace = prefixes[c], traces[c]
            own, sinks = self.pool(trace, prefix)
            first, _ = self.pool(trace, prefix, self.generation.first_tokens)
            replayed, _ = self.pool(
                self.checkpoints[c].replay(prefix, self.rows(prefix), traces[other].answers), prefix
            )
            arrays |= {
                f"context_{c}": trace.context[::draws],
                f"answer_{c}": mean_of_draws(own, draws),
                f"first_tokens_{c}": mean_of_draws(first, draws),
                f"answer_{c}_on_{other}_text": mean_of_draws(replayed, draws),
                f"tokens_{c}": self.padded(trace.answers).reshape(count, draws, -1),
                f"sinks_{c}": sinks.reshape(count, draws),
            }
        return arrays

    def edited(
        self, checkpoint: str, ids: Sequence[str], prompts: "Tokens", edits: Sequence[Edit | None]
    ) -> list[dict[str, Array]]:
        """Generate under each edit, which has one vector a prompt. None is the unedited model.

        Returns for each: `tokens` [n, draws, max_tokens], `context` [n, d], and the answer state [n, d] with
        the edit added (`reached`) and before it is (`read`). A prompt's conditions share one batch, so the
        zero-dose check takes the real edits' path. A prompt that an edit skips gets its unedited result.
        """
        run = partial(self._edited, checkpoint, self.checkpoints[checkpoint].prefill(prompts), ids)
        if self.plain:
            return [run(np.arange(len(ids)), edit) for edit in edits]
        merged, prompt_of, row_of = merge(edits, (len(ids), self.prompter.config.hidden_size))
        length = max(map(len, prompts)) + self.generation.max_tokens
        answers = min(MERGED_BATCHES * self.settings.batch_size, MERGED_TOKENS // length)
        size = max(len(ids), answers // self.generation.draws, 2)  # room for the unedited and zero rows
        batches = list(by_prompt(prompt_of, size))
        parts = [run(prompt_of[batch], of_rows(merged, batch)) for batch in batches]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        found_at = np.searchsorted(np.concatenate(batches), row_of)  # passes over repeated rows
        return [{name: array[rows] for name, array in arrays.items()} for rows in found_at]

    def _edited(
        self, checkpoint: str, prefix: "Prefix", ids: Sequence[str], prompts: Array, edit: Edit | None
    ) -> dict[str, Array]:
        """`prompts` are positions in the prefix, which may repeat, and the edit has a vector for each."""
        draws = self.generation.draws
        each = np.repeat(np.arange(len(prompts)), draws)
        rows, names = prompts[each], [ids[i] for i in prompts]
        trace = self._generate(checkpoint, prefix, names, rows, of_rows(edit, each))
        limits = self.generation.sink_ratio.value * prefix.typical_norm[rows]
        return {
            "tokens": self.padded(trace.answers).reshape(len(prompts), draws, -1),
            "context": trace.context[::draws],
            "reached": mean_of_draws(pool(trace.tokens, limits)[0], draws),
            "read": mean_of_draws(pool(trace.unedited, limits)[0], draws),
        }


def unpadded(tokens: Array) -> list[int]:
    return tokens[tokens != NO_TOKEN].tolist()
