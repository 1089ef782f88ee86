"""Sentence embeddings, for measuring how similar a feature's top examples are."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.pretrained import load
from mapdiff.stats.arrays import Array

BATCH = 64


def embed(source: Source, base: Path, texts: Sequence[str]) -> Array:
    """Mean-pooled last hidden states of the encoder, normalised to unit length: [n, e]."""
    import torch

    folder = hub.fetch(source, base)
    tokenizer = load("AutoTokenizer", folder, source)
    model = load("AutoModel", folder, source, use_safetensors=True)
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    window = min(model.config.max_position_embeddings, tokenizer.model_max_length)
    vectors: dict[str, Array] = {}
    for start in range(0, len(distinct), BATCH):
        batch = distinct[start : start + BATCH]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=window, return_tensors="pt")
        with torch.inference_mode():
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]).sum(1)
        vectors.update(zip(batch, torch.nn.functional.normalize(sums.float()).numpy(), strict=True))
    return np.stack([vectors[text] for text in texts])
