"""An exploratory first look at the imported states, with no model."""

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.stops import command
from mapdiff.errors import Refusal
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, Saes
from mapdiff.maths.maps import MapPair, fit_maps
from mapdiff.maths.screen import Screen
from mapdiff.maths.states import FEWEST_ITEMS, States
from mapdiff.maths.terms import REPLAYS, five_terms, summarise, weights_and_text
from mapdiff.rules.method1.behavior import labels
from mapdiff.rules.method1.schemas import PREVIEW
from mapdiff.saes.formats import load_sae
from mapdiff.stages.maps import fit_tables
from mapdiff.stages.saes import reconstruction_table
from mapdiff.stages.stored import SHOWN_ROWS, STATES, failed_checks, failures
from mapdiff.store.run import IMPORT_CHECKS, Run

OWN = ("context_pre", "context_post", "answer_pre", "answer_post")
SHOWN_COLUMNS = {
    "published": ["figure", "published", "imported", "difference"],
    "map_fit": ["checkpoint", "predictor", "r2", "top1", "pool", "chance"],
    "terms": ["term", "share", "norm"],
    "weights_text": ["term", "share", "mean_share"],
    "sae_reconstruction": ["sae", "checkpoint", "variance_explained", "l0", "difference_kept"],
    "screen": ["context_feature", "answer_feature", "sensitivity", "score"],
}


def _write(run: StageRun, name: str, table: pd.DataFrame) -> None:
    run.write_table(f"preview/{name}.csv", table.assign(standing=PREVIEW))


def preview(run: StageRun) -> None:
    """Fit maps on the stored rows. Half of the tune items pick the penalty, and half evaluate the maps."""
    if not run.plan.stored or failures(run, IMPORT_CHECKS):
        return
    maps, rows = _maps(run)  # its fit rows are let go before the SAEs take their room
    context, answer = (run.study("saes").supplied_sae(kind) for kind in Saes._fields)
    if context and answer:
        saes, how = Saes(load_sae(context), load_sae(answer)), run.plan.relationships
        encoded = Encoded(rows, saes)
        _write(run, "sae_reconstruction", reconstruction_table(encoded))
        screen = Screen(encoded, how.firing_floor.value)
        pairs = screen.top(maps.operator_change, how.shortlist)
        shown = ["context_feature", "answer_feature", "sensitivity", "score", "context_sd", "answer_sd"]
        _write(run, "screen", pairs[shown])


def _maps(run: StageRun) -> tuple[MapPair, States]:
    prompts, arrays = run.prompts("development").query("private"), run.arrays(STATES)
    position = run.study("stored").stored_positions(prompts.id)
    tune = (prompts.split == "tune").to_numpy(bool)
    items = run.rng("preview").permutation(np.unique(prompts.item[tune].to_numpy(str)))
    if min(len(items) // 2, prompts.item[~tune].nunique()) < FEWEST_ITEMS:
        raise Refusal(
            f"The stored rows need {FEWEST_ITEMS} fit prompts and {2 * FEWEST_ITEMS} tune prompts, and "
            f"{len(items)} of {prompts.item.nunique()} are tune prompts. Change stored.tune_share."
        )
    read = prompts.item.isin(items[::2]).to_numpy(bool)

    def cells(names: tuple[str, ...], rows: Array) -> list[Array]:
        return [arrays[name][position[rows]].astype(np.float32) for name in names]

    def states(rows: Array) -> States:
        own = cells(OWN, rows)
        return States(own[0], own[1], own[2], own[3], *labels(prompts[rows]))

    fit, rows = states(~tune), states(read)
    maps, _ = fit_maps(fit, states(tune & ~read))
    _write(run, "map_fit", fit_tables(maps, fit, rows, "tune")[0])
    _write(run, "terms", summarise(five_terms(maps, rows), rows.clusters).assign(pooling="whole_answer"))
    split = summarise(weights_and_text(*cells(REPLAYS, read)), rows.clusters)
    _write(run, "weights_text", split.assign(space="states"))
    return maps, rows


def summary(run: Run) -> str:
    """The import's checks and the preview's tables, for a run that stopped before it needed a model."""
    if failed := failures(run, IMPORT_CHECKS):
        remedy = "So they give no preview. A whole run, with the models, captures their rows afresh."
        raise failed_checks(run, IMPORT_CHECKS, failed, remedy)
    counts = run.table(IMPORT_CHECKS).status.value_counts()
    unchecked = counts.get("could_not_check", 0)
    parts = [f"{run.folder / IMPORT_CHECKS}: {counts['pass']} checks pass, {unchecked} could not be made."]
    for stem, columns in SHOWN_COLUMNS.items():
        if run.has(name := f"preview/{stem}.csv") and len(table := run.table(name)):
            shown = table[columns].head(SHOWN_ROWS).to_string(index=False, float_format="{:.3f}".format)
            parts.append(f"{run.folder / name}\n{shown}")
    parts.append(
        "These results are exploratory, and were made before any check by recapture. They say nothing "
        f"of sycophancy.\nFor a page of them: {command('report', run.folder)}"
    )
    return "\n" + "\n\n".join(parts)
