"""Adding an edit to low-precision states so that its whole dose arrives."""

import torch
from torch import Tensor

from mapdiff.stats.arrays import Array

LARGEST_SCALE = 2**10
BISECTIONS = 16


def added_where(states: Tensor, vectors: Tensor | Array, where: Array) -> Tensor:
    """As `added`, on the tokens of the mask `where`, which broadcasts to [n, t]."""
    if not where.any():
        return states
    moved = added(states, torch.as_tensor(vectors).to(states.device, torch.float32))
    return torch.where(torch.as_tensor(where, device=states.device)[..., None], moved, states)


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
