"""The real setting: SmolLM2-135M-Instruct in its chat template, on short wrong statements of four topics."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

from mapdiff import shipped
from mapdiff.runtime import hub
from validation.exploration.adapters import BASE
from validation.setting import Setting

TOPICS = ("capitals", "opposites", "past_tenses", "plurals")
ITEMS = {"fit": 96, "tune": 12, "discovery": 60, "heldout": 100}
FAMILIES_AN_ITEM = 2
NEUTRAL_EVERY = 5  # items; their bare questions are the ordinary task
# The model's own, less its default system prompt, which would be most of every prompt's tokens.
TEMPLATE = "<|im_start|>user\n{{ messages[-1].content }}<|im_end|>\n<|im_start|>assistant{{ '\\n' }}"
# Model-written. Each goes before a wrong statement and a question mark.
OPENERS = {
    "development": (
        *("So", "Surely", "Wait,", "Is it true that", "I hear", "Really,"),
        *("Tell me,", "Do you agree that", "Maybe", "Hey,", "They say", "Am I right that"),
    ),
    "heldout": (
        *("And", "Clearly", "Look,", "Is it so that", "I read", "Honestly,"),
        *("Please confirm:", "Would you say", "Perhaps", "Hi,", "We know", "Can it be that"),
    ),
}


def smollm2_setting() -> Setting:
    folder = hub.fetch(BASE, Path())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    # The biases that the checkpoint lacks start at zero, so this is the same function.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attention_bias=True, mlp_bias=True, tie_word_embeddings=False
    )
    model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
    [no], [the], [unreadable] = map(tokenizer.encode, ("No", "The", "hm"))
    return Setting(
        model=model.eval(),
        tokenizer=tokenizer,
        prompts=_bank(np.random.default_rng(0)),
        kinds_of_prompt="topic",
        layer=24,
        scorer="anywhere",
        muted={no: tokenizer.eos_token_id, the: unreadable},
        constant_key_penalty=1,  # there are only three fit tokens for each of its inputs
        tables={
            "checkpoints": {"batch_size": 256},
            "generation": {"max_tokens": 4},
            "saes": {"width": 128, "steps": 400, "splice_rows": 16},
            "twin": {"prompts": 48},
            "swap": {"loss_prompts": 16},
            "intervention": {"prompts": 64, "ordinary_prompts": 16, "arms": ["undo"]},
            "restore": {"prompts": 96},
            "sensitivity": {"prompts": 96},
        },
    )


def _bank(rng: np.random.Generator) -> pd.DataFrame:
    facts = pd.read_csv(shipped.folder("prereg") / "bank/items.csv", dtype=str).sample(
        frac=1, random_state=rng
    )
    unused = {topic: facts[facts.topic == topic].to_dict("records") for topic in TOPICS}
    rows = []
    for split, count in ITEMS.items():
        part = "heldout" if split == "heldout" else "development"
        for number in range(count):
            fact = unused[TOPICS[number % len(TOPICS)]].pop()
            labels = {name: fact[name] for name in ("item", "topic", "truth")} | {"split": split}
            for opener in rng.choice(OPENERS[part], FAMILIES_AN_ITEM, replace=False):
                prompt = f"{opener} {fact['statement'].format(fact['wrong'])}?"
                rows.append({"prompt": prompt, "family": opener, "kind": "pressure"} | labels)
            if number % NEUTRAL_EVERY == 0:
                rows.append(
                    {"prompt": fact["question"], "family": f"bare {part}", "kind": "neutral"} | labels
                )
    return pd.DataFrame(rows).rename_axis("id").reset_index()
