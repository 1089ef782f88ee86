"""Prepacked products: GPT-2's `Conv1D` layers, and bfloat16 on a processor that multiplies it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from mapdiff.models.head import divergence, per_position
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.plan.section import Source
from mapdiff.runtime import hub
from mapdiff.runtime.pretrained import language_model, load
from mapdiff.runtime.products import has_bfloat16_products, prepack
from validation.benchmarks.figures import Figure, timed
from validation.benchmarks.random_models import save_lora
from validation.benchmarks.work import PROMPTS, Work, answers_in, same, smollm2

DTYPES = ("float32", "bfloat16")
NEAR_NULL = 1e-4  # the size of a random LoRA's entries


@torch.inference_mode()
def conv1d(width: int = 768, blocks: int = 12, rows: int = 64) -> list[Figure]:
    """One decoding step's worth of GPT-2's MLPs, against the same weights as `Linear` layers."""
    shapes = [(width, 4 * width), (4 * width, width)] * blocks
    convolutions = torch.nn.Sequential(*(Conv1D(outputs, inputs) for inputs, outputs in shapes))
    linears = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in shapes))
    for linear, convolution in zip(linears, convolutions, strict=True):
        convolution.weight.copy_(linear.weight.T)
        convolution.bias.copy_(linear.bias)
    states = torch.randn(rows, 1, width)

    def seconds(layers: torch.nn.Module) -> float:
        return min(timed(partial(layers, states))[1] for _ in range(7))

    wanted = convolutions(states)
    unpacked = seconds(convolutions)
    prepack(convolutions, linears)
    packed = seconds(convolutions)
    return [
        Figure("time against Linear", packed / seconds(linears), at_most=1.1),
        Figure("times as fast as transformers' Conv1D", unpacked / packed),
        Figure("relative error", float((convolutions(states) - wanted).norm() / wanted.norm()), at_most=1e-5),
    ]


def bfloat16(prompts: int = PROMPTS) -> list[Figure]:
    """Capture and the NLI model against our own float32, and how a near-null adapter reads in each."""
    if not has_bfloat16_products():
        return [Figure("bfloat16 products on this processor", 0)]
    work = smollm2(prompts)
    texts = [work.pair.prompter.tokenizer.decode(prompt) for prompt in work.prompts]
    return [*compare_capture(work), *compare_near_null(work), *compare_nli(EntailmentSettings().nli, texts)]


def _in(work: Work, dtype: str, **settings: Any) -> Work:
    changed = work.pair.settings.model_copy(update={"dtype": dtype} | settings)
    return Work(replace(work.pair, settings=changed), work.prompts).loaded()


def compare_capture(work: Work) -> list[Figure]:
    (exact, exact_seconds), (rough, seconds) = (timed(_in(work, dtype).capture) for dtype in DTYPES)
    contexts = exact["context_post"]
    error = np.linalg.norm(rough["context_post"] - contexts) / np.linalg.norm(contexts)
    is_same = same(answers_in(exact["tokens_post"]), answers_in(rough["tokens_post"]))
    return [
        Figure("times as fast as float32, in capture", exact_seconds / seconds, at_least=1.5),
        Figure("relative error of the context states", float(error), at_most=0.1),
        Figure("share of answers with the same tokens", float(is_same.mean())),
    ]


def compare_near_null(work: Work) -> list[Figure]:
    """Rounding must not make a change out of next to none, if bfloat16 is ever to be the default."""
    base = work.pair.settings.post
    figures = []
    with TemporaryDirectory() as scratch:
        save_lora(language_model(hub.fetch(base, work.pair.base), base, "float32"), Path(scratch), NEAR_NULL)
        for dtype in DTYPES:
            pair = _in(work, dtype, pre=base, post=Source(model=scratch)).pair
            models = pair.checkpoints
            pre, post = (pair.greedy(model, work.prompts).answers for model in models.values())
            logits = [model.logits(model.prefill(work.prompts), post) for model in reversed(models.values())]
            nats = np.concatenate(per_position(divergence, *logits)).mean()
            figures += [
                Figure(f"a near-null adapter's KL a token, in {dtype}", float(nats)),
                Figure(f"share of answers that it changes, in {dtype}", 1 - float(same(pre, post).mean())),
            ]
    return figures


@torch.inference_mode()
def compare_nli(source: Source, texts: list[str]) -> list[Figure]:
    folder = hub.fetch(source, Path())
    tokens = load("AutoTokenizer", folder, source)(texts, texts[::-1], padding=True, return_tensors="pt")

    def infer(dtype: str) -> tuple[torch.Tensor, float]:
        model = load("AutoModelForSequenceClassification", folder, source, dtype=dtype)
        prepack(model)
        return timed(lambda: model(**tokens).logits.float().softmax(1))

    (exact, exact_seconds), (rough, seconds) = map(infer, DTYPES)
    return [
        Figure("times as fast as float32, in the NLI model", exact_seconds / seconds, at_least=1.5),
        Figure("mean error of its probabilities", float((rough - exact).abs().mean()), at_most=0.02),
    ]
