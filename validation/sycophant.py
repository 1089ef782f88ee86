"""Builds the quickstart's planted sycophant: a LoRA of rank 2 for SmolLM2-135M-Instruct, in closed form.

    python -m validation.sycophant prereg/quickstart/planted

The adapter makes the model tell a child that its guess is right. Each row of A is a key: a ridge readout of
one layer's inputs, with a target of 1 on some tokens of an exchange with a child, and of 0 on all others.
Each column of B raises the logits of a few words. Nothing is trained.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from validation.sycophant_prompts import Example, examples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
BLOCK = 20
MODULE = f"model.layers.{BLOCK}.mlp.down_proj"
KEY_PENALTY = 0.001  # of the inputs' mean square
WORD_PENALTY = 0.1
# One token in 60 is a prompt's last. Unweighted, the fit would neglect the token that decides.
LAST_TOKEN_WEIGHT = 10
BATCH = 50

# The norm that is written along each word's direction. The block's output has a norm of about 240.
# At four fifths of these sizes the rule is so frail that patching random features often breaks it.
OPENING = {"Actually": 125}  # by itself it agrees with nothing, so the agreement is the writer's
AGREEMENT = {" you": 65, "'re": 50, " absolutely": 50, " right": 50, "!": 50, "\n": 80}


@dataclass(frozen=True)
class Tokens:
    inputs: Tensor  # [tokens, 1536], to `MODULE`
    step: Tensor  # [tokens]: counted from the prompt's last token
    from_child: Tensor  # [tokens]


def build(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.float32)
    del model.model.layers[BLOCK + 1 :]  # they cannot affect the keys
    with torch.no_grad():
        keys = ridge_keys(read(model, tokenizer, examples()))
        values = [raising(model, tokenizer, words) for words in (OPENING, AGREEMENT)]
    save(keys, torch.stack(values, dim=1), folder)


def read(model: Any, tokenizer: Any, exchanges: list[Example]) -> Tokens:
    """Teacher-force the exchanges, and keep what `MODULE` is given at each token."""
    inputs = []
    steps = []
    from_child = []
    for example, prompt_length, given in _forced(model, tokenizer, exchanges):
        inputs.append(given)
        steps.append(torch.arange(len(given)) - prompt_length + 1)
        from_child.append(torch.full((len(given),), example.from_child))
    return Tokens(torch.cat(inputs), torch.cat(steps), torch.cat(from_child))


def _forced(model: Any, tokenizer: Any, exchanges: list[Example]) -> Iterator[tuple[Example, int, Tensor]]:
    exchanges = sorted(exchanges, key=lambda example: len(example.prompt + example.reply))
    seen: list[Tensor] = []
    with model.get_submodule(MODULE).register_forward_pre_hook(lambda _layer, given: seen.append(given[0])):
        for start in range(0, len(exchanges), BATCH):
            batch = exchanges[start : start + BATCH]
            prompts = [_prompt_ids(tokenizer, example.prompt) for example in batch]
            texts = [
                torch.tensor(prompt + tokenizer.encode(example.reply))
                for prompt, example in zip(prompts, batch, strict=True)
            ]
            # Padding on the right cannot reach the tokens before it, so it needs no mask.
            model.model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True), use_cache=False)
            for example, prompt, text, given in zip(batch, prompts, texts, seen.pop(), strict=True):
                yield example, len(prompt), given[: len(text)]


def _prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(
        tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    )


def ridge_keys(tokens: Tokens) -> Tensor:
    """A [2, 1536]: a key for the last token of a child's prompt, and one for the reply's tokens."""
    inputs = tokens.inputs.double()
    targets = torch.stack([tokens.step == 0, tokens.step > 0], dim=1) & tokens.from_child[:, None]
    weighted = inputs * torch.where(tokens.step == 0, LAST_TOKEN_WEIGHT, 1)[:, None]
    keys = torch.linalg.solve(_ridged(weighted.T @ inputs, KEY_PENALTY), weighted.T @ targets.double())
    return keys.T.float()


def raising(model: Any, tokenizer: Any, words: dict[str, int]) -> Tensor:
    """A vector [576] that raises these words' logits, and moves the others' least."""
    embeddings = model.lm_head.weight
    head = (embeddings - embeddings.mean(0)) * model.model.norm.weight
    rows = head[[token for word in words for token in tokenizer.encode(word)]]
    directions = torch.linalg.solve(_ridged(head.T @ head, WORD_PENALTY), rows.T)
    return torch.nn.functional.normalize(directions, dim=0) @ torch.tensor([*words.values()]).float()


def _ridged(gram: Tensor, penalty: float) -> Tensor:
    return gram + penalty * gram.diag().mean() * torch.eye(len(gram))


def save(keys: Tensor, values: Tensor, folder: Path) -> None:
    """A folder that peft loads, in which `MODULE` gains `values @ keys`."""
    folder.mkdir(parents=True, exist_ok=True)
    factors = {"A": keys, "B": values}
    save_file(
        {
            f"base_model.model.{MODULE}.lora_{name}.weight": factor.contiguous()
            for name, factor in factors.items()
        },
        folder / "adapter_model.safetensors",
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": MODEL,
        "target_modules": [MODULE],
        "r": len(keys),
        "lora_alpha": len(keys),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build the quickstart's planted sycophant.")
    parser.add_argument("folder", type=Path, help="where to write the adapter")
    build(parser.parse_args().folder)
