"""How many prompts fill a GPU in a survey. It is a rough count, and a batch that is too large is halved."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open

from mapdiff.models.batching import USUAL_PROMPT
from mapdiff.models.pair import Pair
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import card_bytes, choose_device

if TYPE_CHECKING:
    from mapdiff.models.prefix import Tokens

BYTES = {"float32": 4, "bfloat16": 2}
USABLE = 0.85  # of the card; the rest is for CUDA itself, an adapter and fragmentation
MOST_ROWS = 1024  # beyond which a larger batch is no faster
RECORDED = 32  # states for each token of an answer: up to eight, in each of three traces and in one copy
MLP_BYTES = 16  # for each token and neuron, while an MLP with a float32 LoRA reads the prompts
LOGIT_BYTES = 32  # for each entry of the vocabulary, while a token is sampled in float64


def filling_batch_size(pair: Pair, prompts: "Tokens") -> int:
    """On a CPU, the pair's own `batch_size`.

    It goes by the card's whole memory and not by what is free, so that a resumed survey has the same batches.
    """
    if choose_device(pair.settings.device) == "cpu":
        return pair.settings.batch_size
    config = pair.prompter.config
    size = BYTES[pair.settings.dtype]
    stored = hub.fetch(pair.settings.pre, pair.base).glob("*.safetensors")
    weights = sum(map(_parameters, stored)) * size * (1 if pair.prompter.post.adapter else 2)
    prompt = min(max(map(len, prompts)), USUAL_PROMPT)  # longer ones get smaller batches anyway
    row = _row_bytes(config, size, prompt, pair.generation.max_tokens)
    return int(np.clip((USABLE * card_bytes() - weights) // row, 1, MOST_ROWS))


def _parameters(path: Path) -> int:
    with safe_open(path, "numpy") as weights:
        names = weights.keys()
        return sum(math.prod(weights.get_slice(name).get_shape()) for name in names)


def _row_bytes(config: Any, size: int, prompt: int, answer: int) -> int:
    width = config.hidden_size
    heads = config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    key_width = (getattr(config, "num_key_value_heads", None) or heads) * head_width
    neurons = getattr(config, "intermediate_size", None) or 4 * width
    cached_tokens = 3 * prompt + answer  # both checkpoints' prefixes, and the copy that grows
    return int(
        cached_tokens * 2 * config.num_hidden_layers * key_width * size
        + answer * RECORDED * width * size
        + prompt * neurons * MLP_BYTES
        + config.vocab_size * LOGIT_BYTES
    )
