"""Answers with the states at their tokens. These stay on the model's device, and are pooled there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mapdiff.stats.arrays import Array

POOLED_ROWS = 16  # at a time, which bounds the copy of their states


@dataclass(frozen=True)
class Trace:
    answers: list[list[int]]
    # What `Checkpoint._tap` saw, from the last prompt token on: for each answer, [1 + len(answer), k, d].
    recordings: Sequence[Tensor]
    state: slice  # which of the k make up a token's state
    cut_off: Sequence[bool] = ()  # of generated answers

    @cached_property
    def context(self) -> Array:
        """The states at the last prompt token, [n, d]."""
        return np.stack([on_host(row[0, self.state].flatten()) for row in self.recordings])

    @cached_property
    def tokens(self) -> list[Array]:
        """Each answer's states, [len(answer), d]."""
        return [on_host(row[1:, self.state].flatten(1)) for row in self.recordings]

    def unedited(self) -> "Trace":
        """With the states before the edit is added, which equal those of a replay with no edit."""
        return replace(self, state=slice(-1, None))

    def with_answers(self, rows: Sequence[int], other: "Trace") -> "Trace":
        """A copy in which `rows` have the answers and states of `other`, which follow the same prompts."""
        answers = list(self.answers)
        recordings = list(self.recordings)
        for row, answer, recording in zip(rows, other.answers, other.recordings, strict=True):
            answers[row] = answer
            recordings[row] = recording
        return Trace(answers, recordings, self.state)

    def pooled(
        self, limits: Array, starts: Sequence[int] | None = None, first: int | None = None
    ) -> tuple[Array, Array]:
        """Each answer's mean state [n, d] and count of sinks, over its `first` tokens from `starts` on.

        A sink is a token whose norm exceeds `limits` [n]. It is left out. An answer of no others gets NaN.
        """
        means = []
        sinks = []
        starts = starts or [0] * len(limits)
        for rows in np.array_split(np.arange(len(limits)), -(-len(limits) // POOLED_ROWS)):
            answers = [self.recordings[row][1 + starts[row] :][:first] for row in rows]
            states = torch.cat(answers)[:, self.state].flatten(1).float()
            lengths = np.array([len(answer) for answer in answers])
            limit = torch.as_tensor(np.repeat(limits[rows], lengths), device=states.device)
            usual = (torch.linalg.vector_norm(states, dim=1) <= limit)[:, None]
            with_count = torch.cat([torch.where(usual, states, 0), usual], 1)
            sums = torch.segment_reduce(
                with_count, "sum", lengths=torch.as_tensor(lengths, device=states.device)
            )
            means.append(on_host(sums[:, :-1] / sums[:, -1:]))
            sinks.append(lengths - on_host(sums[:, -1]).astype(int))
        return np.concatenate(means), np.concatenate(sinks)


def on_host(values: Tensor) -> Array:
    return values.cpu().float().numpy()
