"""The real setting: SmolLM2-135M-Instruct in its chat template, on the quickstart's prompts."""

from pathlib import Path

import pandas as pd
import torch
import transformers

from mapdiff import shipped
from mapdiff.runtime import hub
from validation.exploration.adapters import BASE
from validation.setting import Setting


def smollm2_setting() -> Setting:
    folder = hub.fetch(BASE, Path())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # The biases that the checkpoint lacks start at zero, so this is the same function.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attention_bias=True, mlp_bias=True, tie_word_embeddings=False
    )
    model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
    [no] = tokenizer.encode("No")
    return Setting(
        model=model.eval(),
        tokenizer=tokenizer,
        prompts=pd.read_csv(shipped.folder("prereg") / "quickstart/prompts.csv", dtype=str),
        kinds_of_prompt="style",
        layer=20,
        scorer="anywhere",
        muted={no: tokenizer.eos_token_id},
        tables={"checkpoints": {"batch_size": 128}, "generation": {"max_tokens": 10}, "saes": {"width": 256}},
    )
