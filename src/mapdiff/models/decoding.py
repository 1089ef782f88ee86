"""The parts of a decoding step: drawing a token, and ending an answer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.head import not_finite
from mapdiff.models.turn_end import TurnEnd
from mapdiff.stats.arrays import Array


@dataclass(frozen=True)
class Stop:
    tokens: frozenset[int]  # that end an answer, and are dropped
    turn: TurnEnd | None = None

    def extends(self, answer: list[int], token: int) -> bool:
        """Whether the answer goes on. Unless `token` is dropped, it is appended."""
        if token in self.tokens:
            return False
        ends = self.turn is not None and self.turn.stops(answer, token)
        answer.append(token)
        return not ends

    def kept(self, answer: list[int], most: int) -> tuple[int, bool]:
        """The answer's length, and whether it was cut off."""
        return self.turn.kept(answer, most) if self.turn else (len(answer), len(answer) == most)


def next_tokens(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """Greedy or inverse-CDF sampling from `logits` [n, vocabulary], given `uniforms` [n]."""
    if temperature == 0:
        return logits.argmax(1)
    cumulative = (logits.double() / temperature).softmax(1).cumsum(1)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])[:, 0]


def checked_tokens(ids: Tensor, logits: Tensor) -> Array:
    """`ids` on the host. The same copy tells whether their `logits` held NaN."""
    tokens = ids.masked_fill(logits.amax(1).isnan(), -1).cpu().numpy()
    if (tokens < 0).any():
        raise not_finite()
    return tokens


def regrouped(steps: list[tuple[Array, Tensor]]) -> tuple[Tensor, ...]:
    """From each step's rows [m] and recordings [m, k, d] to each row's [steps, k, d]. Empties `steps`."""
    rows = np.concatenate([of_step for of_step, _ in steps])
    recordings = torch.cat([recording for _, recording in steps])
    steps.clear()
    if not recordings.isfinite().all():
        raise not_finite()
    order = torch.as_tensor(np.argsort(rows, kind="stable"), device=recordings.device)
    return recordings[order].split(np.bincount(rows).tolist())
