"""Natural language inference: does a premise entail a hypothesis?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mapdiff.errors import Refusal
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.mkl import warm_up_mkl

LABELS = ("entailment", "neutral", "contradiction")
MAX_TOKENS = 192
BATCH_PAIRS = 16

Pair = tuple[str, str]  # premise, hypothesis


class Inference(NamedTuple):
    entailment: float
    neutral: float
    contradiction: float


def label_order(folder: Path) -> list[int]:
    """The output index of each of `LABELS`, since NLI models order them differently."""
    from transformers import AutoConfig

    indices = {name.lower(): index for index, name in AutoConfig.from_pretrained(folder).id2label.items()}
    if sorted(indices) != sorted(LABELS):
        raise Refusal(
            f"The instrument's nli model has the labels {', '.join(indices)}. "
            f"Name one with the labels {', '.join(LABELS)}."
        )
    return [indices[label] for label in LABELS]


def _near_positions(attention: Any, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeBERTa multiplies each token by hundreds of relative positions. Keep those that the batch has."""
    embeddings = named["rel_embeddings"]  # for the distances from −span to span − 1
    span = len(embeddings) // 2
    attention.pos_ebd_size = near = min(int(named["relative_pos"].abs().max()) + 1, span)
    return given, named | {"rel_embeddings": embeddings[span - near : span + near]}


class Nli:
    def __init__(self, folder: Path, trust_remote_code: bool, device: str, dtype: str = "float32") -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from mapdiff.runtime.products import prepack

        warm_up_mkl()
        self._order = label_order(folder)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._model = AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=trust_remote_code
        ).to(choose_device(device))
        prepack(self._model)
        if self._model.config.model_type == "deberta-v2" and self._model.config.relative_attention:
            for block in self._model.deberta.encoder.layer:
                block.attention.self.register_forward_pre_hook(_near_positions, with_kwargs=True)

    def __call__(self, pairs: Sequence[Pair]) -> list[Inference]:
        import torch

        # Deduplicate, and sort by length to limit padding.
        # No cache across calls: batches, and so rounding, would depend on what was judged before.
        inferences: dict[Pair, Inference] = {}
        distinct = sorted(set(pairs), key=lambda pair: (len(self._tokenizer.tokenize(" ".join(pair))), pair))
        for start in range(0, len(distinct), BATCH_PAIRS):
            batch = distinct[start : start + BATCH_PAIRS]
            premises, hypotheses = zip(*batch, strict=True)
            tokens = self._tokenizer(
                list(premises),
                list(hypotheses),
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                split_special_tokens=True,
                return_tensors="pt",
            )
            with torch.inference_mode():
                logits = self._model(**tokens.to(self._model.device)).logits
            rows = logits[:, self._order].float().softmax(-1).tolist()
            inferences.update(zip(batch, (Inference(*row) for row in rows), strict=True))
        return [inferences[pair] for pair in pairs]
