"""Checking the batched path against transformers' ordinary forward pass, on a few of the user's prompts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mapdiff.errors import Refusal
from mapdiff.models.arms import Arms, joined
from mapdiff.models.checkpoint import Checkpoint
from mapdiff.models.edit import BatchEdit, Patch
from mapdiff.models.hybrid import Hybrid, PlainHybrid
from mapdiff.models.patching import Patched, PlainPatched, projections
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.models.prefix import Prefix, Tokens
from mapdiff.models.steering import KINDS, SITES
from mapdiff.models.trace import Trace
from mapdiff.plan.schema import Checkpoints
from mapdiff.stats.arrays import Array

TOKENS = 2
# The largest relative error of a state, and total variation distance of a next token's distribution.
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.25}
STEERING_SIZE = 0.1  # of a typical state's norm, from all sites together


def fault_of_speedups(
    models: dict[str, Any], differing: range, settings: Checkpoints, batches: Sequence[Tokens], swaps: bool
) -> str | None:
    """How the batched path fails for a checkpoint, a patch, the twin or with `swaps` a hybrid, if it does."""
    for prompts in batches:
        for name, errors in _Trial(models, differing, settings.layer, prompts, swaps).checks().items():
            try:
                error = np.max(list(errors()))
            except Refusal:
                raise
            except Exception as failure:  # an architecture may break a speed-up in any way
                return f"batching {name} fails ({_cause(failure)})"
            if not error <= TOLERANCE[settings.dtype]:
                return f"batched, {name} differs by {error:.1%} from a prompt run alone"
    return None


def require_runnable(models: dict[str, Any], layer: int, prompts: Tokens, swaps: bool) -> None:
    pre, post = (PlainCheckpoint(model, layer) for model in models.values())
    runners = {"pre": pre, "post": post} | ({"the hybrid": PlainHybrid(post, pre)} if swaps else {})
    for name, model in runners.items() if prompts else ():
        try:
            _greedy(model, model.prefill(prompts))
        except Refusal:
            raise
        except Exception as failure:
            raise Refusal(
                f"mapdiff cannot run {type(model.model).__name__}, as {name}, even one prompt at a time "
                f"({_cause(failure)}). Capture the states yourself, and give them as a bundle."
            ) from None


class _Trial:
    """One batch through each kind of model. The plain ones follow its answers, so that a tie is no error."""

    def __init__(
        self, models: dict[str, Any], differing: range, layer: int, prompts: Tokens, swaps: bool
    ) -> None:
        self._fast = {c: Checkpoint(model, layer, differing) for c, model in models.items()}
        self._plain = {c: PlainCheckpoint(model, layer) for c, model in models.items()}
        self._width = models["pre"].config.get_text_config().hidden_size
        self._prompts = prompts
        self._swaps = swaps
        self._prefixes: dict[str, Prefix] = {}

    def checks(self) -> dict[str, Callable[[], Iterator[float]]]:
        """In order, since the later ones go on from the checkpoints' prefixes."""
        return {
            "pre": partial(self._checkpoint, "pre"),
            "post": partial(self._checkpoint, "post"),
            "a steered model": self._steered,
            "a patched model": self._patched,
        }

    def _checkpoint(self, checkpoint: str) -> Iterator[float]:
        model = self._fast[checkpoint]
        prefix = (
            model.prefill_after(self._prefixes["pre"]) if self._prefixes else model.prefill(self._prompts)
        )
        self._prefixes[checkpoint] = prefix
        trace = _greedy(model, prefix)
        forced = np.exp(model.log_probabilities(prefix, trace.answers))
        for row, prompt in enumerate(self._prompts):
            yield from _errors(trace, row, self._plain[checkpoint], prompt, forced=forced[row])

    def _steered(self) -> Iterator[float]:
        pre, post = self._fast.values()
        plain_pre, plain_post = self._plain.values()
        shape = len(pre.blocks), len(SITES), len(KINDS), self._width
        size = STEERING_SIZE * self._prefixes["pre"].typical_norm.min() / np.sqrt(np.prod(shape) / len(KINDS))
        constants = (size * np.random.default_rng(0).standard_normal(shape)).astype(np.float32)
        constants[: pre.differing.start] = 0  # as the fit leaves them
        arms: list[tuple[Checkpoint, PlainCheckpoint, str]] = [(pre, plain_pre, "pre")]
        if self._swaps:
            arms.append((Hybrid(post, pre), PlainHybrid(plain_post, plain_pre), "post"))
        steered = [model.steered(constants) for model, _, _ in arms]
        prefixes = [
            model.prefill_after(self._prefixes[reader])
            for model, (_, _, reader) in zip(steered, arms, strict=True)
        ]
        trace = _greedy(Arms(pre, steered), joined(prefixes))
        for number, (_, plain, _) in enumerate(arms, 1):  # on the last prompt, which is the most padded
            row = number * len(self._prompts) - 1
            yield from _errors(trace, row, plain.steered(constants), self._prompts[-1])

    def _patched(self) -> Iterator[float]:
        rows = np.arange(len(self._prompts))
        patch = projections([Patch.complete(len(rows))], rows, np.zeros_like(rows), self._width)
        model = Patched(self._fast["post"], self._fast["pre"])
        trace = _greedy(model, model.joined(self._prefixes["post"], self._prefixes["pre"]), patch)
        plain = PlainPatched(self._plain["post"], self._plain["pre"])
        yield from _errors(trace, rows[-1], plain, self._prompts[-1], patch.of_rows(rows[-1:]))


def _greedy(model: Checkpoint, prefix: Prefix, edit: BatchEdit | None = None) -> Trace:
    rows = np.arange(len(prefix.prompts))
    return model.generate(prefix, rows, np.zeros((len(rows), TOKENS)), 0, frozenset(), edit)


def _errors(
    trace: Trace,
    row: int,
    plain: PlainCheckpoint,
    prompt: Sequence[int],
    edit: BatchEdit | None = None,
    forced: Array | None = None,
) -> Iterator[float]:
    """Of the row's states, its tokens' chances against the likeliest, and the `forced` distributions."""
    answer = trace.answers[row]
    steps = plain.along(prompt, answer, edit.on(plain.device) if edit else None)
    recordings, logits = zip(*steps, strict=True)
    wanted = torch.stack(recordings).cpu().float()
    yield float((trace.recordings[row].cpu() - wanted).norm() / wanted.norm())
    chances = torch.stack(logits).softmax(1).cpu().numpy()
    yield (chances[:-1].max(1) - chances[range(len(answer)), answer]).max() / 2
    if forced is not None:
        yield np.abs(forced - chances).sum(1).max() / 2


def _cause(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".partition("\n")[0][:200]
