"""Everything that can be refused before long work starts."""

from dataclasses import dataclass

import pandas as pd

from mapdiff import hub
from mapdiff.errors import Refusal
from mapdiff.hub.cuda import choose_device
from mapdiff.hub.finding import ADAPTER_CONFIG
from mapdiff.inputs.bundle import check_states
from mapdiff.inputs.judgments import read_judgments
from mapdiff.instruments import registry
from mapdiff.saes.formats import load_sae
from mapdiff.stages.judging import JUDGED_SPLITS, exchanges
from mapdiff.stages.loading import FEWEST_ITEMS
from mapdiff.stages.study import Study


@dataclass(frozen=True)
class Sizes:
    widths: dict[str, int]  # of the context and the answer states
    prompt_tokens: list[int]  # empty for a bundle


def preflight(study: Study, needs_models: bool = True) -> Sizes:
    """Without `needs_models`, it asks for the tokenizer, but for no CUDA, weights or judge."""
    plan, prompts = study.plan, study.prompts
    for split, items in prompts[prompts.split != "unused"].groupby("split").item.nunique().items():
        if items < FEWEST_ITEMS:
            raise Refusal(
                f"The {split} split has {items} items, and needs {FEWEST_ITEMS} or more. Add prompts."
            )
    sizes = _check_prompts(study) if study.pair else _check_bundle(study)
    if study.pair and needs_models:
        _check_weights(study)
    for kind, width in sizes.widths.items():
        if (folder := study.supplied_sae(kind)) and (reads := load_sae(folder).encoder.shape[1]) != width:
            raise Refusal(
                f"The SAE in {folder} reads width {reads}, and the {kind} states have width {width}. "
                "Supply the SAE of this model and layer, or none, to have one trained."
            )
    if plan.instrument and needs_models:
        judged = prompts[prompts.split.isin(JUDGED_SPLITS)]
        if study.bundle and pd.concat([judged.answer_pre, judged.answer_post]).isna().all():
            raise Refusal("[instrument] has nothing to judge. Add answer_pre and answer_post to the prompts.")
        registry.preflight(plan.instrument, study.folder, exchanges(judged.assign(text="")))
    if plan.saes.embedder and needs_models:
        hub.fetch(plan.saes.embedder, study.folder)
    if plan.timestamp:
        study.resolve(plan.timestamp.roots)
    return sizes


def _check_prompts(study: Study) -> Sizes:
    pair, prompts = study.pair, study.prompts[study.prompts.split != "unused"]
    assert pair
    messages = dict(zip(prompts.id, prompts.messages, strict=True))
    lengths = pair.prompter.check_prompts(messages, pair.generation.max_tokens)
    return Sizes(dict.fromkeys(("context", "answer"), pair.prompter.config.hidden_size), lengths)


def _check_weights(study: Study) -> None:
    pair = study.pair
    assert pair
    if pair.settings.device == "cuda":
        choose_device("cuda")
    for source in (pair.settings.pre, pair.settings.post):
        folder = hub.local_folder(source, study.folder)
        if folder and not any(folder.glob("*.safetensors")):
            what = "adapter" if (folder / ADAPTER_CONFIG).is_file() else "model"
            raise Refusal(
                f"{folder} has no safetensors weights, and pickles are not opened. Save the {what} again."
            )


def _check_bundle(study: Study) -> Sizes:
    assert study.bundle
    shapes = check_states(study.bundle, study.prompts.id.tolist())
    if study.judgments:
        read_judgments(study.judgments, study.prompts)
    return Sizes({kind: shapes[f"{kind}_pre"][1] for kind in ("context", "answer")}, [])
