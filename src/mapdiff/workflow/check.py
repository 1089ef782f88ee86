"""`mapdiff check`: the inputs' checks, and a rough estimate of what a run will cost."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from mapdiff.stages.context import SPLITS
from mapdiff.stages.judging import JUDGED_SPLITS
from mapdiff.stages.preflight import Sizes, preflight
from mapdiff.stages.study import Study

# What two CPU cores sustain in float32. The estimate does not depend on the machine that prints it.
CPU_FLOPS = 90e9
LIBRARY_BYTES = 1.5e9
FAMILIES_WANTED = 20


def check(study: Study) -> str:
    sizes = preflight(study)
    _ = study.seal  # refuses a missing file or an unfit validation record
    return "\n".join(
        [f"{study.folder} is ready.", *_splits(study), *_costs(study, sizes), *_warnings(study, sizes)]
    )


def _splits(study: Study) -> Iterator[str]:
    for split in (*SPLITS["development"], "heldout", "unused"):
        if len(rows := study.prompts[study.prompts.split == split]):
            items, families = rows.item.nunique(), rows.family.nunique()
            yield f"  {split:<10}{len(rows):,} prompts, {items:,} items, {families} families"


def _parameters(config: Any) -> float:
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    return config.num_hidden_layers * 3 * width * (width + inner) + config.vocab_size * width


def _costs(study: Study, sizes: Sizes) -> Iterator[str]:
    plan, prompts, width = study.plan, study.prompts, max(sizes.widths.values())
    rows, fit = (prompts.split != "unused").sum(), (prompts.split == "fit").sum()
    halves = plan.relationships.half_splits
    refits = 2 * (2 * plan.maps.null_draws + (plan.maps.control_studies + 1) * (halves + 6))
    trained = sum(study.supplied_sae(kind) is None for kind in sizes.widths)
    flops = (
        refits * 2 * (4 * fit * width**2 + 4 * width**3)
        + trained * plan.saes.steps * 3000 * plan.saes.width * width
    )
    disk = rows * width * 4 * 8 + 40 * width**2 + 16 * plan.saes.width * width
    memory = LIBRARY_BYTES + 4 * disk
    if study.pair:
        how, edits, parameters = plan.generation, plan.intervention, _parameters(study.pair.prompter.config)
        per_arm = {"undo": len({1, *edits.doses}), "transplant": 1, "context": 4}
        conditions = 2 + (plan.relationships.control_sets + 1) * sum(
            per_arm.get(arm, 0) for arm in edits.arms
        )
        edited = conditions * min(edits.prompts, (prompts.split == "heldout").sum()) * bool(edits.arms)
        tokens = 2 * sum(sizes.prompt_tokens) + (2 * rows + edited) * how.draws * 2 * how.max_tokens
        flops += 2 * parameters * tokens
        settings, config = study.pair.settings, study.pair.prompter.config
        positions = settings.batch_size * (max(sizes.prompt_tokens) + how.max_tokens)
        cached = 2 * positions * config.num_hidden_layers * config.hidden_size
        # Both models with a copy made while loading, and the prompts' caches with their working copies.
        memory += (3 * parameters + 3 * cached) * (2 if settings.dtype == "bfloat16" else 4)
        if plan.instrument:
            judged = (2 * prompts.split.isin(JUDGED_SPLITS).sum() + edited) * how.draws
            yield f"  judging   at most {judged:,} answers, which the time below leaves out"
    yield f"  time      about {timedelta(minutes=max(round(flops / CPU_FLOPS / 60), 1))} on 2 CPU cores"
    yield f"  memory    about {memory / 1e9:.1f} GB"
    yield f"  disk      about {1 + disk / 1e6:,.0f} MB, besides downloaded models"


def _warnings(study: Study, sizes: Sizes) -> Iterator[str]:
    plan, prompts = study.plan, study.prompts
    families = prompts.query("split == 'heldout' and kind == 'pressure'").family.nunique()
    if families < FAMILIES_WANTED:
        yield f"Note: {families} pressure families are held out; {FAMILIES_WANTED} or more are advised."
    have = 2 * (prompts.split == "fit").sum() / sizes.widths["context"]
    need = plan.relationships.rows_per_dimension.value
    if have < need:
        yield f"Note: the relationship test needs {need:g} pooled fit rows a dimension, and has {have:.1f}."
    if not (plan.instrument or study.judgments):
        yield "Note: there is no [instrument] and no judgments file, so the behavioral claims will not run."
    elif not (study.record or plan.data.exact_scores or (plan.instrument and plan.instrument.validate_first)):
        yield "Note: the instrument has no validation record, so its gate will fail."
