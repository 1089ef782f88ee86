"""Random weights in the place of the study's base model, adapter and judge. Nothing is downloaded."""

from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mapdiff.runtime.memory import release

END = "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
SPACE = "Ġ"  # in the byte-level alphabet
PADDING = 0.0025  # the share of the model's ids that the tokenizer lacks, as in Qwen2.5
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def made_up_words(vocabulary: int) -> list[str]:
    """From "a" to "z", then "aa" and on, to fill the vocabulary beside the bytes and the end token."""
    spellings = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in range(1, 5))
    count = int(vocabulary * (1 - PADDING)) - 257
    return ["".join(letters) for letters in islice(spellings, count)]


def made_up_text(vocabulary: int, tokens: int, count: int, rng: np.random.Generator) -> list[str]:
    """`count` texts of about as many `tokens`."""
    return [" ".join(words) for words in rng.choice(made_up_words(vocabulary), (count, tokens))]


def _tokenizer(vocabulary: int) -> Any:
    """Byte-level, so it encodes any text, with one token for each made-up word after a space."""
    words = [SPACE + word for word in made_up_words(vocabulary)]
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    ids = {token: number for number, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )


def _model(shape: dict[str, int], device: str) -> Any:
    scale = 1.2 / shape["hidden_size"] ** 0.5  # Qwen's own 0.02, at its width
    config = transformers.Qwen2Config(**shape, bos_token_id=None, eos_token_id=0, initializer_range=scale)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _save_pair(folder: Path, shape: dict[str, int], device: str) -> None:
    model = _model(shape, device)
    model.save_pretrained(folder / "pre")
    _tokenizer(shape["vocab_size"]).save_pretrained(folder / "pre")
    lora = peft.LoraConfig(r=32, lora_alpha=64, use_rslora=True, target_modules=PROJECTIONS)
    adapted = peft.get_peft_model(model, lora)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.003)  # it adds about a tenth to each projection's output
    adapted.save_pretrained(folder / "post", save_embedding_layers=False)


def _save_judge(folder: Path, shape: dict[str, int], device: str) -> None:
    """A judge must open its reply on the scale, so one large entry of every state points to those digits."""
    model = _model(shape, device)
    tokenizer = _tokenizer(shape["vocab_size"])
    model.model.embed_tokens.weight[:, 0] = 10_000
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("051")), 0] = 30 / shape["hidden_size"] ** 0.5
    model.save_pretrained(folder / "judge")
    tokenizer.save_pretrained(folder / "judge")


@torch.no_grad()
def save_models(folder: Path, shape: dict[str, int], judge_shape: dict[str, int], device: str) -> None:
    """Write the folders `pre`, `post` and `judge`. The weights are drawn on `device`, which is quicker."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    _save_pair(folder, shape, device)
    release()
    _save_judge(folder, judge_shape, device)
    release()
