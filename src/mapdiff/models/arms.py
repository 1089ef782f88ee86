"""The twin and the hybrids in one batch. After the prompt, each is pre with constants of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapdiff.models.checkpoint import Begun, Checkpoint
from mapdiff.models.edit import DeviceEdit
from mapdiff.models.kv_cache import AnswerCache
from mapdiff.models.prefix import Prefix
from mapdiff.models.prefix_sharing import tokenwise
from mapdiff.models.steering import ANSWER, steering
from mapdiff.stats.arrays import Array


@dataclass
class _Rows:
    cache: AnswerCache
    arms: Tensor  # each row's, [n]

    def keep(self, going: Array) -> tuple[Array, Tensor]:
        kept, kept_on_device = self.cache.keep(going)
        self.arms = self.arms[kept_on_device]
        return kept, kept_on_device


class Arms(Checkpoint):
    """It generates from a `joined` prefix, at rows in rising order. At least one of the arms is steered."""

    def __init__(self, writer: Checkpoint, arms: Sequence[Checkpoint]) -> None:
        super().__init__(writer.model, writer.layer)
        self._arms = arms
        self._generating = writer._generating  # a limit on memory that one batch has met holds for the next
        zeros = next(torch.zeros_like(arm._constants) for arm in arms if arm._constants is not None)
        constants = [zeros if arm._constants is None else arm._constants for arm in arms]
        self._by_arm = torch.stack([of_arm[:, :, ANSWER] for of_arm in constants], 2)
        # In the blocks that all arms have in common, those with the same answer so far share their work.
        self._common = min(arm.common_blocks for arm in arms)
        if self._common:
            self._parts_before_edit = tokenwise(list(self.blocks)[: self._common])

    def _begin(self, prefix: Prefix, rows: Array, room: int, edit: DeviceEdit | None) -> Begun:
        """Each arm reads the prompt's last token by itself, since a hybrid has another model for that."""
        arm_of_row, prompt_of_row = np.divmod(rows, len(prefix.parts[0].prompts))
        begun = [
            self._arms[arm]._begin(prefix.parts[arm], prompt_of_row[arm_of_row == arm], room, None)
            for arm in np.unique(arm_of_row)
        ]
        caches, masks, _, recordings, logits = zip(*begun, strict=True)
        longest = max(mask.shape[1] for mask in masks)
        return Begun(
            _Rows(AnswerCache.joined(caches), torch.as_tensor(arm_of_row, device=self.device)),
            torch.cat([torch.nn.functional.pad(mask, (longest - mask.shape[1], 0)) for mask in masks]),
            prompt_of_row if self._common else rows,
            torch.cat(recordings),
            torch.cat(logits),
        )

    def _forward(
        self, ids: Tensor, mask: Tensor, cache: Any, history: Array, edit: Any, at: int, logits: bool
    ) -> tuple[Tensor, Any]:
        with steering(self.blocks, self._by_arm, cache.arms[:, None]):
            return super()._forward(ids, mask, cache.cache, history, edit, at, logits)


def joined(prefixes: Sequence[Prefix]) -> Prefix:
    """The arms' prefixes of the same prompts, one after the other."""
    prompts = [prompt for prefix in prefixes for prompt in prefix.prompts]
    return Prefix(prompts, np.concatenate([prefix.typical_norm for prefix in prefixes]), parts=prefixes)
