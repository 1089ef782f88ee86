"""Wrappers of `from_pretrained` that turn load errors and missing weights into refusals."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mapdiff.errors import Refusal, SettingRefusal
from mapdiff.plan.section import Source
from mapdiff.runtime.hub import name_of
from mapdiff.runtime.mkl import warm_up_mkl

TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
TEMPLATE_DATE = datetime(2025, 1, 1)


def load(kind: str, folder: Path, source: Source, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`."""
    import transformers

    if kind.startswith("AutoModel"):
        warm_up_mkl()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(
            folder, trust_remote_code=source.trust_remote_code, **options
        )
    except (OSError, ValueError, ImportError, SafetensorError, RecursionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingRefusal(
            f"{name_of(source)} cannot be loaded: {cause} It must be a transformers model with safetensors "
            "weights.",
            "If it needs its repository's code, read that code, then set trust_remote_code = true.",
            "Code in a model's repository is only ever run for a study that allows it.",
        ) from error


def chat_template(tokenizer: Any) -> str:
    return with_fixed_date(tokenizer.get_chat_template())


def with_fixed_date(template: str) -> str:
    """The chat template with today's date fixed, so that a sealed study's prompts never change."""
    return TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)


def language_model(folder: Path, source: Source, dtype: str, kind: str = "AutoModelForCausalLM") -> Any:
    """Load a language model on the CPU. Refuses one with missing or misshapen weights."""
    import torch

    options = {"dtype": getattr(torch, dtype), "use_safetensors": True, "output_loading_info": True}
    model, info = load(kind, folder, source, ignore_mismatched_sizes=True, **options)
    if missing := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise Refusal(
            f"{name_of(source)} has {len(missing)} missing or misshapen weights, such as {missing[0]}, which "
            "would be left random. Save it again as a complete causal language model."
        )
    return model
