"""Where a truth is planted: a model in Llama's layout, its prompts, and the size of its study."""

from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Setting:
    model: Any  # pre. Its projections have biases, and its head is not tied to its embedding
    tokenizer: Any
    prompts: pd.DataFrame  # a bank, with its splits
    kinds_of_prompt: str  # the column whose values recur in every split. One of them triggers the rules
    layer: int  # L, where the changes are planted
    scorer: str  # a function of `agreeing`
    muted: dict[int, int]  # disagreeing tokens, each with a stand-in that leaves an answer without a score
    constant_key_penalty: float  # of the key that should be 1 on every token, new ones too
    tables: dict[str, dict[str, Any]]  # of the plan; all else takes the defaults
