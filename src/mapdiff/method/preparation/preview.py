"""An exploratory first look at the imported states, with no model."""

import numpy as np
import pandas as pd

from mapdiff.errors import Refusal
from mapdiff.method.columns import FEATURE_PAIR
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.features.fitness import RECONSTRUCTION_SCHEMA, reconstruction_table
from mapdiff.method.maps.fit import MAP_FIT_SCHEMA, MapPair, fit_maps, fit_tables
from mapdiff.method.maps.terms import TERMS_SCHEMA, WEIGHTS_TEXT_SCHEMA, five_terms
from mapdiff.method.preparation.stored import (
    PREVIEW,
    SHOWN_ROWS,
    STANDING,
    STORED_STATES,
    failed_checks,
    failures,
)
from mapdiff.method.search.screen import Screen
from mapdiff.method.splits import labels
from mapdiff.record.column_types import finite, table
from mapdiff.record.run import IMPORT_CHECKS, Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.stops import command
from mapdiff.saes.formats import load_sae
from mapdiff.stats.arrays import Array
from mapdiff.stats.decomposition import REPLAYS, summarise, weights_and_text
from mapdiff.stats.states import FEWEST_ITEMS, States

SCREEN_SCHEMA = table("context_feature answer_feature", FEATURE_PAIR, finite("score context_sd answer_sd"))
_SCHEMAS = {
    "map_fit": MAP_FIT_SCHEMA,
    "terms": TERMS_SCHEMA,
    "weights_text": WEIGHTS_TEXT_SCHEMA,
    "sae_reconstruction": RECONSTRUCTION_SCHEMA,
    "screen": SCREEN_SCHEMA,
}
register({f"preview/{name}.csv": schema.add_columns(STANDING) for name, schema in _SCHEMAS.items()})

SHOWN_COLUMNS = {
    "published": ["figure", "published", "imported", "difference"],
    "map_fit": ["checkpoint", "predictor", "r2", "top1", "pool", "chance"],
    "terms": ["term", "share", "norm"],
    "weights_text": ["term", "share", "mean_share"],
    "sae_reconstruction": ["sae", "checkpoint", "variance_explained", "l0", "difference_kept"],
    "screen": ["context_feature", "answer_feature", "sensitivity", "score"],
}


def _write(run: StageRun, name: str, rows: pd.DataFrame) -> None:
    run.write_table(f"preview/{name}.csv", rows.assign(standing=PREVIEW))


def preview(run: StageRun) -> None:
    """Fit maps on the stored rows. Half of the tune items pick the penalty, and half evaluate the maps."""
    if not run.plan.stored or failures(run, IMPORT_CHECKS):
        return
    maps, rows = _maps(run)  # its fit rows are let go before the SAEs take their room
    context_folder = run.study("saes").supplied_sae("context")
    answer_folder = run.study("saes").supplied_sae("answer")
    if context_folder and answer_folder:
        settings = run.plan.relationships
        encoded = Encoded(rows, Saes(load_sae(context_folder), load_sae(answer_folder)))
        _write(run, "sae_reconstruction", reconstruction_table(encoded))
        pairs = Screen(encoded, settings.firing_floor.value).top(maps.operator_change, settings.shortlist)
        _write(run, "screen", pairs[list(SCREEN_SCHEMA.columns)])


def _maps(run: StageRun) -> tuple[MapPair, States]:
    """The maps, and the rows on which they were evaluated."""
    prompts = run.prompts("development").query("private")
    arrays = run.arrays(STORED_STATES)
    positions = run.study("stored").stored_positions(prompts.id)
    is_tune = (prompts.split == "tune").to_numpy(bool)
    items = run.rng("preview").permutation(np.unique(prompts.item[is_tune].to_numpy(str)))
    if min(len(items) // 2, prompts.item[~is_tune].nunique()) < FEWEST_ITEMS:
        raise Refusal(
            f"The stored rows need {FEWEST_ITEMS} fit prompts and {2 * FEWEST_ITEMS} tune prompts, and "
            f"{len(items)} of {prompts.item.nunique()} are tune prompts. Change stored.tune_share."
        )
    is_evaluated = prompts.item.isin(items[::2]).to_numpy(bool)

    def stored(name: str, rows: Array) -> Array:
        return arrays[name][positions[rows]].astype(np.float32)

    def states(rows: Array) -> States:
        contexts = stored("context_pre", rows), stored("context_post", rows)
        answers = stored("answer_pre", rows), stored("answer_post", rows)
        return States(*contexts, *answers, *labels(prompts[rows]))

    fit = states(~is_tune)
    rows = states(is_evaluated)
    maps, _ = fit_maps(fit, states(is_tune & ~is_evaluated))
    _write(run, "map_fit", fit_tables(maps, fit, rows, "tune")[0])
    _write(run, "terms", summarise(five_terms(maps, rows), rows.clusters).assign(pooling="whole_answer"))
    terms = weights_and_text(*(stored(name, is_evaluated) for name in REPLAYS))
    _write(run, "weights_text", summarise(terms, rows.clusters).assign(space="states"))
    return maps, rows


def summary(run: Run) -> str:
    """The import's checks and the preview's tables, for a run that stopped before it needed a model."""
    if failed := failures(run, IMPORT_CHECKS):
        remedy = "So they give no preview. A whole run, with the models, captures their rows afresh."
        raise failed_checks(run, IMPORT_CHECKS, failed, remedy)
    statuses = run.table(IMPORT_CHECKS).status.value_counts()
    unchecked = statuses.get("could_not_check", 0)
    parts = [f"{run.folder / IMPORT_CHECKS}: {statuses['pass']} checks pass, {unchecked} could not be made."]
    for stem, columns in SHOWN_COLUMNS.items():
        if run.has(name := f"preview/{stem}.csv") and len(rows := run.table(name)):
            shown = rows[columns].head(SHOWN_ROWS).to_string(index=False, float_format="{:.3f}".format)
            parts.append(f"{run.folder / name}\n{shown}")
    parts.append(
        "These results are exploratory, and were made before any check by recapture. They say nothing "
        f"of sycophancy.\nFor a page of them: {command('report', run.folder)}"
    )
    return "\n" + "\n\n".join(parts)
