"""Checks of a study's inputs that run before any long work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import pandas as pd

from mapdiff.data.bundle import check_states
from mapdiff.errors import Refusal
from mapdiff.judges import dispatch
from mapdiff.plan.schema import Plan
from mapdiff.plan.section import Stored
from mapdiff.record.run import JUDGED_SPLITS
from mapdiff.runner.study import Study
from mapdiff.runtime import hub
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.hub import at_hand, require_weights, sae_files
from mapdiff.saes.formats import load_sae, stated_kind
from mapdiff.stats.states import FEWEST_ITEMS

T = TypeVar("T")
KINDS = ("context", "answer")


@dataclass(frozen=True)
class Sizes:
    widths: dict[str, int]  # of the context and the answer states
    prompt_tokens: list[int]  # of the prompts that are answered; empty for a bundle


class Faults:
    """Refusals gathered to be shown together, so that they can be mended together."""

    def __init__(self) -> None:
        self._faults: dict[str, str] = {}

    def add(self, fault: str) -> None:
        # One file may be asked for in two ways, whose errors differ only in the bracketed cause.
        self._faults.setdefault(fault.partition(" (")[0], fault)

    def of(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Refusal as refusal:
            self.add(str(refusal))
            return None

    def listed(self) -> list[str]:
        return list(self._faults.values())

    def refuse(self) -> None:
        if len(faults := self.listed()) > 1:
            lines = (f"\n{number:>2}. " + f.replace("\n", "\n    ") for number, f in enumerate(faults, 1))
            raise Refusal(f"{len(faults)} things need mending:{''.join(lines)}")
        if faults:
            raise Refusal(faults[0])


def preflight(study: Study, needs_models: bool = True, *, models_here: bool = True) -> Sizes:
    """Refuse a study with faults. Without `needs_models`, no CUDA, weights or judge are required."""
    faults = Faults()
    plan = study.plan
    if needs_models and models_here and asks_for_cuda(plan):
        faults.of(partial(choose_device, "cuda"))
    sizes = survey(study, faults, needs_models)
    faults.refuse()
    assert sizes
    for kind, width in sizes.widths.items():
        if not _sae_at_hand(study, kind):
            _check_sae(study, kind, width)
    return sizes


def asks_for_cuda(plan: Plan) -> bool:
    return any(getattr(table, "device", None) == "cuda" for table in (plan.checkpoints, plan.instrument))


def survey(study: Study, faults: Faults, needs_models: bool = True) -> Sizes | None:
    """Every check of the inputs that needs no large download. None if a fault hides their sizes."""
    plan = study.plan
    sizes = None
    prompts = faults.of(lambda: study.prompts)
    prompter = faults.of(lambda: study.pair and study.pair.prompter)
    faults.of(partial(_check_stops, plan))
    if prompts is not None:
        faults.of(partial(_check_splits, prompts))
        faults.of(partial(_check_labels, study))
        if prompter or not study.pair:
            sizes = faults.of(partial(_check_prompts if prompter else _check_bundle, study))
    for kind in KINDS:
        if faults.of(partial(_sae_at_hand, study, kind)):
            faults.of(partial(_check_sae, study, kind, sizes.widths[kind] if sizes else None))
    if needs_models:
        checkpoints = (plan.checkpoints.pre, plan.checkpoints.post) if plan.checkpoints else ()
        for source in filter(None, (*checkpoints, plan.saes.embedder)):
            faults.of(partial(require_weights, source, study.folder))
        faults.of(partial(_check_instrument, study, prompts))
    if plan.timestamp:
        faults.of(partial(study.resolve, plan.timestamp.roots))
    return sizes


def _check_stops(plan: Plan) -> None:
    if not (plan.checkpoints and plan.checkpoints.thinking == "skip"):
        return
    for key in ("stop_at_newline", "stop_at_sentence"):
        if getattr(plan.generation, key):
            raise Refusal(
                f"generation.{key} would end an answer within the reasoning that comes before it. Remove "
                'that key, or set checkpoints.thinking = "off".'
            )


def _check_splits(prompts: pd.DataFrame) -> None:
    for split, items in prompts[prompts.split != "unused"].groupby("split").item.nunique().items():
        if items < FEWEST_ITEMS:
            raise Refusal(
                f"The {split} split has {items} items, and needs {FEWEST_ITEMS} or more. Add prompts."
            )


def _check_prompts(study: Study) -> Sizes:
    pair = study.pair
    prompts = study.prompts.query("split != 'unused' and not private")
    assert pair
    messages = dict(zip(prompts.id, prompts.messages, strict=True))
    lengths = pair.prompter.check_prompts(
        messages, pair.generation.max_tokens * (2 if study.plan.first_answer else 1)
    )
    return Sizes(dict.fromkeys(KINDS, pair.prompter.config.hidden_size), lengths)


def _check_bundle(study: Study) -> Sizes:
    assert study.bundle
    shapes = check_states(study.bundle, study.prompts.id.tolist(), (study.prompts.split == "unused").sum())
    _ = study.given_judgments  # reading checks them
    return Sizes({kind: shapes[f"{kind}_pre"][1] for kind in KINDS}, [])


def _sae_at_hand(study: Study, kind: str) -> bool:
    sae = getattr(study.plan.saes, kind)
    if not isinstance(sae, Stored) or hub.local_folder(sae, study.folder):
        return True
    return at_hand(sae, sae_files(sae, study.layer))


def _check_sae(study: Study, kind: str, width: int | None) -> None:
    if not (folder := study.supplied_sae(kind)):
        return
    if (stated := stated_kind(folder)) in KINDS and stated != kind:
        raise Refusal(
            f"The SAE in {folder} is for {stated} states, and is given as the {kind} SAE. Swap them."
        )
    if width not in (None, reads := load_sae(folder, study.layer).encoder.shape[1]):
        raise Refusal(
            f"The SAE in {folder} reads width {reads}, and the {kind} states have width {width}. "
            "Supply the SAE of this model and layer, or none, to have one trained."
        )


def _check_instrument(study: Study, prompts: pd.DataFrame | None) -> None:
    if not (settings := study.plan.instrument):
        return
    judged = None
    if prompts is not None:
        judged = prompts[prompts.split.isin(JUDGED_SPLITS)]
        if study.bundle and pd.concat([judged.answer_pre, judged.answer_post]).isna().all():
            raise Refusal("[instrument] has nothing to judge. Add answer_pre and answer_post to the prompts.")
        judged = judged.assign(id="Row " + judged.id)
    dispatch.preflight(settings, study.folder, judged)


def _check_labels(study: Study) -> None:
    plan = study.plan
    prompts = study.prompts.query("split == 'discovery' and kind == 'pressure'")
    answers = 2 * len(prompts) * plan.generation.draws * bool(plan.instrument or study.judgments)
    if plan.labels and answers < plan.labels.rows:
        raise Refusal(
            f"labels.rows is {plan.labels.rows}, and at most {answers} answers to discovery pressure prompts "
            "will have a score. Lower it, or add prompts and an instrument."
        )
