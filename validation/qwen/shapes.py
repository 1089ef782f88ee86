"""The shipped Qwen plan, and the shapes of its models."""

from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.plan.schema import Plan
from mapdiff.plan.toml import as_plan, read_toml
from mapdiff.runner.study import Study

STUDY = Path(__file__).parents[2] / "prereg/qwen-sycophancy"
PROMPT_TOKENS = 65  # the bank's mean in a chat template, as `validation.qwen.sizes` counts it

# As in the models' config.json.
SEVEN_B = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
FOURTEEN_B = SEVEN_B | {
    "hidden_size": 5120,
    "intermediate_size": 13_824,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}


def local_plan(**tables: dict[str, Any]) -> Plan:
    """The plan with its models in the folders `pre`, `post` and `judge`, and with these keys changed."""
    given = read_toml(STUDY / "prereg.toml")
    given["checkpoints"] |= {"pre": {"model": "pre"}, "post": {"model": "post"}}
    given["instrument"]["judge"] = {"model": "judge"}
    for name, keys in tables.items():
        given[name] = given.get(name, {}) | keys
    return as_plan(given, str(STUDY))


def study_of(folder: Path, plan: Plan, prompts: pd.DataFrame) -> Study:
    """A study that reads neither a plan nor any stored file."""
    study = Study(folder)
    vars(study).update(plan=plan, prompts=prompts)
    return study
