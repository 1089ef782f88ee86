"""Checking the batched path against transformers' ordinary forward pass, on a few of the user's prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mapdiff.errors import Refusal
from mapdiff.models.checkpoint import Checkpoint, Prefix, Tokens
from mapdiff.models.hybrid import Hybrid, PlainHybrid
from mapdiff.models.plain import PlainCheckpoint
from mapdiff.plan.schema import Checkpoints

FAST = (Checkpoint, Hybrid)
PLAIN = (PlainCheckpoint, PlainHybrid)
TOKENS = 2
# The largest relative error of a state, and total variation distance of a next token's distribution.
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.25}


def fault_of_speedups(
    models: dict[str, Any], settings: Checkpoints, batches: Sequence[Tokens], swaps: bool
) -> str | None:
    """How the batched path fails for a checkpoint, or with `swaps` for a hybrid, if it does."""
    fast = _runners(models, settings.layer, swaps, *FAST)
    plain = _runners(models, settings.layer, swaps, *PLAIN)
    for name in fast if batches else ():
        try:
            error = _disagreement(fast[name], plain[name], batches)
        except Refusal:
            raise
        except Exception as failure:  # an architecture may break a speed-up in any way
            return f"batching {name} fails ({_cause(failure)})"
        if not error <= TOLERANCE[settings.dtype]:
            return f"batched, {name} differs by {error:.1%} from a prompt run alone"
    return None


def require_runnable(models: dict[str, Any], layer: int, prompts: Tokens, swaps: bool) -> None:
    for name, model in _runners(models, layer, swaps, *PLAIN).items() if prompts else ():
        try:
            model.generate(model.prefill(prompts), np.arange(1), np.zeros((1, TOKENS)), 0, frozenset())
        except Refusal:
            raise
        except Exception as failure:
            raise Refusal(
                f"mapdiff cannot run {type(model.model).__name__}, as {name}, even one prompt at a time "
                f"({_cause(failure)}). Capture the states yourself, and give them as a bundle."
            ) from None


def _runners(
    models: dict[str, Any], layer: int, swaps: bool, kind: Any, hybrid: Any
) -> dict[str, Checkpoint]:
    pre = kind(models["pre"], layer)
    post = kind(models["post"], layer)
    runners = {"pre": pre, "post": post}
    if swaps:
        runners["the swap to pre's reader"] = hybrid(pre, post)
        runners["the swap to post's reader"] = hybrid(post, pre)
    return runners


def _cause(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".partition("\n")[0][:200]


def _disagreement(fast: Checkpoint, plain: Checkpoint, batches: Sequence[Tokens]) -> float:
    """Both follow the batched path's answers, so that a tie between two tokens is no disagreement."""
    errors = []
    for prompts in batches:
        rows = np.arange(len(prompts))
        prefix = fast.prefill(prompts)
        uncached = Prefix(prompts, np.empty(0))
        batched = fast.generate(prefix, rows, np.zeros((len(rows), TOKENS)), 0, frozenset())
        alone = plain.replay(uncached, rows, batched.answers)
        for states, reference in zip(batched.recorded, alone.recorded, strict=True):
            errors.append(np.linalg.norm(states - reference) / np.linalg.norm(reference))
        batched_chances = np.exp(fast.log_probabilities(prefix, batched.answers))
        alone_chances = np.exp(plain.log_probabilities(uncached, batched.answers))
        errors.append(np.abs(batched_chances - alone_chances).sum(2).max() / 2)
    return float(np.max(errors))
