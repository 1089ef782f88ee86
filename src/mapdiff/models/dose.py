"""Adding an edit to low-precision states so that its whole dose arrives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mapdiff.stats.arrays import Array

LARGEST_SCALE = 2**10
BISECTIONS = 16


@dataclass(frozen=True)
class Additions:
    """Vectors [n, 1, d] that are added at the last prompt token, and those for the answer, if any are."""

    at_prompt: Tensor
    in_answer: Tensor | None

    @classmethod
    def of(cls, at_prompt: Array, in_answer: Array, device: torch.device) -> "Additions":
        def moved(vectors: Array) -> Tensor:
            return torch.tensor(vectors[:, None], dtype=torch.float32, device=device)

        return cls(moved(at_prompt), moved(in_answer) if in_answer.any() else None)

    def of_rows(self, rows: slice | Tensor) -> "Additions":
        return Additions(self.at_prompt[rows], None if self.in_answer is None else self.in_answer[rows])

    def applied_to(self, states: Tensor, at: int) -> Tensor:
        prompt, last, answer = states.tensor_split([max(-at, 0), max(1 - at, 0)], dim=1)
        if last.shape[1]:
            last = added(last, self.at_prompt)
        if answer.shape[1] and self.in_answer is not None:
            answer = added(answer, self.in_answer)
        return torch.cat([prompt, last, answer], 1)


def added(states: Tensor, vectors: Tensor) -> Tensor:
    """`states` [n, t, d] plus float32 `vectors` [n, 1 or t, d], in the states' dtype.

    bfloat16 rounds most of a small edit away. So each token's edit is scaled before rounding, by the factor
    at which what survives has the edit's own length along its direction.
    """
    if states.dtype == torch.float32:
        return states + vectors
    exact = states.float()
    wanted = vectors.square().sum(2, keepdim=True)

    def rounded(log_scale: Tensor) -> Tensor:
        return (exact + log_scale.exp() * vectors).to(states.dtype)

    def excess(log_scale: Tensor) -> Tensor:
        return ((rounded(log_scale) - exact) * vectors).sum(2, keepdim=True) - wanted

    low, high = (torch.full_like(exact[..., :1], scale).log() for scale in (0.25, LARGEST_SCALE))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = excess(middle) >= 0
        low = torch.where(enough, low, middle)
        high = torch.where(enough, middle, high)
    return rounded(torch.where(excess(high).abs() <= excess(low).abs(), high, low))
