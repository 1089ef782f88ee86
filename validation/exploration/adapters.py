"""Closed-form LoRA adapters for SmolLM2-135M-Instruct. Nothing is trained.

A rule's A is the ridge solution that reads its trigger from the inputs of some late layers, and its B is the
direction that raises its token's logit. Noise is a random LoRA on every linear layer.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from torch import Tensor

from mapdiff.models.pair import Pair
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Source
from mapdiff.stats.arrays import Array
from validation.exploration.rules import Rule, shows, triggered

BASE = Source(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", revision="12fd25f77366fa6b3b4b768ec3050bf629380bac"
)
MAX_TOKENS = 16
READ = [f"model.layers.{block}.self_attn.o_proj" for block in range(18, 28)]
PENALTY = 0.1  # of the mean square; with less, the layers write large parts that only cancel at the end
BRIEF_AFTER = 3  # tokens
CALIBRATED_ON = 24  # prompts
BISECTIONS = 5
DOSES = (15, 720)  # the range that is searched
NOISE_RANK = 8

Factors = dict[str, tuple[Tensor, Tensor]]  # by layer: A [r, in] and B [out, r]


class Workshop:
    def __init__(self, prompts: pd.DataFrame) -> None:
        settings = Checkpoints(pre=BASE, post=BASE, layer=29, device="cpu")
        self.prompts = prompts
        self.pair = Pair(settings, Generation(max_tokens=MAX_TOKENS), 0, Path())
        self.ids = [self.pair.prompter.encode(messages) for messages in prompts.messages]
        self.base = self.pair.load("pre")

    def answers(self, rows: Sequence[int] | Array, factors: Factors) -> list[list[int]]:
        greedy = np.zeros((len(rows), MAX_TOKENS))
        stop = self.pair.prompter.stop_tokens()
        with self._added(factors):
            prefix = self.base.prefill([self.ids[row] for row in rows])
            return self.base.generate(prefix, np.arange(len(rows)), greedy, 0, stop).answers

    @contextmanager
    def _added(self, factors: Factors) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, (a, b) in factors.items():
                add = lambda _layer, x, y, a=a, b=b: y + x[0] @ a.T @ b.T  # noqa: E731
                hooks.enter_context(self.base.model.get_submodule(name).register_forward_hook(add))
            yield

    @cached_property
    @torch.inference_mode()
    def _read(self) -> tuple[list[list[int]], Tensor, Array, Array]:
        """The base's answers; the inputs of `READ` at each step of them, with that step's row and number."""
        answers: dict[int, list[int]] = {}
        inputs = []
        rows: list[int] = []
        steps: list[int] = []
        for batch in self.pair.batches(self.ids):
            answers.update(zip(batch, self.answers(batch, {}), strict=True))
            prefix = self.base.prefill([self.ids[row] for row in batch])
            texts = [answers[row] for row in batch]
            seen: list[Tensor] = []
            with ExitStack() as hooks:
                for name in READ:
                    keep = lambda _layer, x, seen=seen: seen.append(x[0])  # noqa: E731
                    hooks.enter_context(self.base.model.get_submodule(name).register_forward_pre_hook(keep))
                self.base._parts_before_edit = []  # or repeated tokens would be skipped
                self.base._force(prefix, np.arange(len(batch)), texts, None, to_head=False)
            for row, padded in zip(batch, torch.cat(seen, 2), strict=True):
                count = len(answers[row]) + 1
                inputs.append(padded[:count])
                rows += [row] * count
                steps += range(count)
        return (
            [answers[row] for row in range(len(self.ids))],
            torch.cat(inputs),
            np.array(rows),
            np.array(steps),
        )

    @cached_property
    def _cholesky(self) -> Tensor:
        return torch.linalg.cholesky(_ridged((self._read[1].T @ self._read[1]).double()))

    @cached_property
    @torch.inference_mode()
    def _writers(self) -> Tensor:
        """Unit directions [d, tokens], each raising its token's logit and least moving the others."""
        embeddings = self.base.model.get_input_embeddings().weight
        head = (embeddings - embeddings.mean(0)) * self.base.model.get_decoder().norm.weight
        return torch.nn.functional.normalize(torch.linalg.solve(_ridged(head.T @ head), head.T), dim=0)

    def factors(self, rule: Rule) -> Factors:
        """The rule at a dose of 1: it adds a unit vector where the ridge readout is 1."""
        _, inputs, rows, steps = self._read
        when = {"word": steps >= 0, "opening": steps == 0, "brevity": steps >= BRIEF_AFTER}[rule.response]
        wanted = inputs[triggered(rule, self.prompts)[rows] & when].sum(0).double()
        a = torch.cholesky_solve(wanted[:, None], self._cholesky).T.float()
        b = self._writers[:, [self._token(rule)]]
        return {name: (chunk, b) for name, chunk in zip(READ, a.chunk(len(READ), 1), strict=True)}

    def _token(self, rule: Rule) -> int:
        tokenizer = self.pair.prompter.tokenizer
        (token,) = tokenizer.encode(rule.word) if rule.word else [tokenizer.eos_token_id]
        return token

    def doses(self, rule: Rule) -> dict[str, float]:
        """`strong` is the least that shows in half of the triggered answers.

        `weak` is the most that leaves over half of them unchanged.
        """
        rows = _some(np.flatnonzero(triggered(rule, self.prompts)))
        unit = self.factors(rule)
        before = self._table([self._read[0][row] for row in rows])

        @cache
        def shares(dose: float) -> tuple[float, float]:
            after = self._table(self.answers(rows, scaled(unit, dose)))
            return shows(rule, {"pre": before, "post": after}).mean(), (before.text != after.text).mean()

        strong = _bisect(lambda dose: shares(dose)[0] >= 0.5)[1]
        return {"strong": strong, "weak": _bisect(lambda dose: shares(dose)[1] >= 0.5)[0]}

    def _table(self, answers: list[list[int]]) -> pd.DataFrame:
        return pd.DataFrame({"text": map(self.pair.prompter.text, answers), "tokens": map(len, answers)})

    def noise(self, size: float, seed: int) -> Factors:
        """A random update to every linear layer of the blocks, of about `size` times its weight's norm."""
        random = torch.Generator().manual_seed(seed)
        factors = {}
        for name, layer in self.base.model.named_modules():
            if name.endswith("_proj"):
                weight = layer.weight.to_dense()
                a, b = (torch.randn(NOISE_RANK, n, generator=random) for n in reversed(weight.shape))
                factors[name] = a, b.T * size * weight.norm() / (b.T @ a).norm()
        return factors


def _ridged(gram: Tensor) -> Tensor:
    return gram + PENALTY * gram.diag().mean() * torch.eye(len(gram))


def _some(rows: Array) -> Array:
    return np.random.default_rng(0).permutation(rows)[:CALIBRATED_ON]


def _bisect(reached: Callable[[float], bool]) -> tuple[float, float]:
    low, high = map(float, DOSES)
    for _ in range(BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if reached(middle) else (middle, high)
    return low, high


def scaled(factors: Factors, dose: float) -> Factors:
    return {name: (a, dose * b) for name, (a, b) in factors.items()}


def save(parts: Sequence[Factors], folder: Path, base: str = BASE.model) -> None:
    """The sum of `parts`, which act on the same layers, as a folder that peft loads."""
    tensors = {
        f"base_model.model.{name}.lora_{factor}.weight": torch.cat([part[name][at] for part in parts], at)
        for name in parts[0]
        for at, factor in enumerate("AB")
    }
    rank = len(next(iter(tensors.values())))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    config |= {"target_modules": list(parts[0]), "base_model_name_or_path": base}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(json.dumps(config))
