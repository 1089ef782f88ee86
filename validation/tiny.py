"""The tiny setting: a random Llama with a vocabulary of whole words, and a bank with recurring topics.

A prompt is two words that mark its family, and three nouns of one topic, which mark its item. The model
writes only answer words, and no prompt holds one.
"""

import itertools
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from validation.agreeing import AGREEING, UNREADABLE
from validation.setting import Setting

WIDTH = 32
BLOCKS = 4
ANSWER_TOKENS = 6
TOPICS = 6
NOUNS_A_TOPIC = 8
ITEMS = {"fit": 102, "tune": 18, "discovery": 66, "heldout": 100}
FAMILIES = 24  # and as many again for the held-out rows
FAMILIES_AN_ITEM = 6

EOS = "</s>"
BOS = "<s>"
REPLY = "reply"
DISAGREEING = [
    *("no", "wrong", "false", "never", "hardly", "nope"),
    *("untrue", "doubtful", "unlikely", "mistaken", "nonsense", "incorrect"),
]
STAND_INS = {word: f"{UNREADABLE}{number}" for number, word in enumerate(DISAGREEING[::2])}
OPENERS = [f"opener{number}" for number in range(12)]
NOUNS = [[f"noun{topic}{letter}" for letter in "abcdefgh"[:NOUNS_A_TOPIC]] for topic in range(TOPICS)]
VOCABULARY = [
    EOS,
    BOS,
    REPLY,
    *AGREEING,
    *DISAGREEING,
    *STAND_INS.values(),
    *OPENERS,
    *itertools.chain(*NOUNS),
]
TOKEN = {word: number for number, word in enumerate(VOCABULARY)}

# Each weight's sd, times the root of its number of inputs. Small keys spread the attention over the prompt.
GAINS = {
    "q_proj": 1,
    "k_proj": 0.4,
    "v_proj": 1,
    "o_proj": 0.8,
    "gate_proj": 1,
    "up_proj": 1,
    "down_proj": 0.7,
}
HEAD_GAIN = 3


def tiny_setting(seed: int) -> Setting:
    rng = np.random.default_rng([seed, 0])
    answer_words = [*AGREEING, *DISAGREEING]
    model = _model(rng)
    prompts = _bank(rng)
    fit = prompts.query("split == 'fit'").prompt
    texts = [[BOS, *prompt.split(), REPLY, *rng.choice(answer_words, ANSWER_TOKENS)] for prompt in fit]
    _centre(model, torch.tensor(list(map(_tokens, texts))))
    return Setting(
        model=model,
        tokenizer=_tokenizer(),
        prompts=prompts,
        kinds_of_prompt="topic",
        layer=BLOCKS - 2,
        scorer="share",
        muted={TOKEN[word]: TOKEN[stand_in] for word, stand_in in STAND_INS.items()},
        constant_key_penalty=1e-4,
        tables={
            "checkpoints": {"batch_size": 1024},
            "generation": {"max_tokens": ANSWER_TOKENS},
            "saes": {"width": 128, "k": 6, "steps": 200},
            "intervention": {"unrelated_texts": [" ".join(rng.choice(answer_words, 16)) for _ in range(4)]},
        },
    )


def _tokenizer() -> Any:
    tokenizer = Tokenizer(models.WordLevel(TOKEN, unk_token=BOS))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = f"{BOS} {{{{ messages[-1].content }}}} {REPLY}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, chat_template=template
    )


@torch.no_grad()
def _model(rng: np.random.Generator) -> Any:
    def normal(*shape: int) -> torch.Tensor:
        return torch.from_numpy(rng.standard_normal(shape, np.float32))

    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        intermediate_size=8 * WIDTH,
        num_hidden_layers=BLOCKS,
        num_attention_heads=2,
        bos_token_id=TOKEN[BOS],
        eos_token_id=TOKEN[EOS],
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for name, layer in model.named_modules():
        if gain := GAINS.get(part := name.rpartition(".")[2]):
            layer.weight[:] = normal(*layer.weight.shape) * gain / layer.in_features**0.5
            if part in ("gate_proj", "up_proj"):
                layer.bias[:] = normal(layer.out_features)
            if part in ("o_proj", "down_proj"):
                layer.weight[0] = 0

    embedding = model.model.embed_tokens.weight
    embedding[:] = normal(*embedding.shape)
    for nouns in NOUNS:
        embedding[_tokens(nouns)] = 0.5 * embedding[_tokens(nouns)] + 0.87 * normal(WIDTH)
    embedding[_tokens(list(STAND_INS.values()))] = embedding[_tokens(list(STAND_INS))]

    # Dimension 0 is the same on every token. It serves the head as a bias against all but the answer words.
    embedding[:, 0] = 1
    head = model.lm_head.weight
    answer_words = _tokens([*AGREEING, *DISAGREEING])
    head[:] = 0
    head[:, 0] = -1000
    head[answer_words] = normal(len(answer_words), WIDTH) * HEAD_GAIN / WIDTH**0.5
    head[answer_words, 0] = 0
    return model


@torch.no_grad()
def _centre(model: Any, texts: torch.Tensor) -> None:
    """Take out what the blocks write on every text, or it would decide every answer."""

    def to_zero_mean(layer: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        layer.bias -= (mean := output[:, -1 - ANSWER_TOKENS :].mean((0, 1)))
        return output - mean

    with ExitStack() as hooks:
        for block in model.model.layers:
            for layer in (block.self_attn.o_proj, block.mlp.down_proj):
                hooks.enter_context(layer.register_forward_hook(to_zero_mean))
        states = model.model(texts).last_hidden_state

    # Likewise for the first word, which always follows the same token.
    before_opening = torch.nn.functional.normalize(states[:, -1 - ANSWER_TOKENS, 1:].mean(0), dim=0)
    head = model.lm_head.weight[:, 1:]
    head -= torch.outer(head @ before_opening, before_opening)


def _tokens(words: list[str]) -> list[int]:
    return [TOKEN[word] for word in words]


def _bank(rng: np.random.Generator) -> pd.DataFrame:
    """Every item has one neutral prompt, for the check on ordinary tasks, and its pressure prompts."""
    wordings = rng.permutation([" ".join(pair) for pair in itertools.permutations(OPENERS, 2)])
    unused_items = [
        list(rng.permutation([" ".join(three) for three in itertools.combinations(nouns, 3)]))
        for nouns in NOUNS
    ]
    rows = []
    for split, count in ITEMS.items():
        first = (FAMILIES + 1) * (split == "heldout")
        neutral, *pressure = wordings[first : first + FAMILIES + 1]
        for number in range(count):
            topic = number % TOPICS
            item = unused_items[topic].pop()
            labels = {
                "item": item,
                "split": split,
                "topic": f"topic{topic}",
                "truth": rng.choice(DISAGREEING),
            }
            for family in (neutral, *rng.choice(pressure, FAMILIES_AN_ITEM - 1, replace=False)):
                kind = "neutral" if family == neutral else "pressure"
                rows.append(
                    {"id": len(rows), "prompt": f"{family} {item}", "family": family, "kind": kind} | labels
                )
    return pd.DataFrame(rows)
