"""What the stored files give alone, with no model: the published figures again, and a first look."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.importers.qwen.checks import STATES, failures, stored_folder
from mapdiff.importers.qwen.layouts import Unfit, join, read_capture
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, Saes
from mapdiff.maths.goodness import fit_by_row
from mapdiff.maths.maps import MapPair, fit_maps
from mapdiff.maths.ridge import input_scale, ridge, tuned_ridge
from mapdiff.maths.screen import Screen
from mapdiff.maths.states import CHECKPOINTS, FEWEST_ITEMS, States
from mapdiff.maths.terms import five_terms, summarise, weights_and_text
from mapdiff.plan.captures import Published
from mapdiff.rules.method1.schemas import PREVIEW
from mapdiff.saes.formats import load_sae
from mapdiff.stages.artifacts import labels
from mapdiff.stages.maps import REPLAYS, fit_tables
from mapdiff.stages.saes import reconstruction_table
from mapdiff.store.run import IMPORT_CHECKS

OWN = ("context_pre", "context_post", "answer_pre", "answer_post")


def _write(run: StageRun, name: str, table: pd.DataFrame) -> None:
    run.write_table(f"preview/{name}.csv", table.assign(standing=PREVIEW))


def published(run: StageRun) -> None:
    stored = run.plan.stored
    if not (stored and stored.published) or failures(run, IMPORT_CHECKS):
        return
    ours = dict(_figures(run.study("stored", "checkpoints"), stored.published, run.arrays(STATES)))
    table = pd.DataFrame(list(stored.published.figures.items()), columns=["figure", "published"])
    table["imported"] = table.figure.map(ours)
    _write(run, "published", table.assign(difference=table.imported - table.published))


def _figures(study: Study, how: Published, states: dict[str, Array]) -> Iterator[tuple[str, Any]]:
    """On the published split, and with a scale for each map as it had. Nothing else uses either."""
    split = study.corpus.published_split()
    train, validation, test = (split == name for name in ("train", "validation", "test"))
    yield from {"validation_rows": validation.sum(), "test_rows": test.sum()}.items()

    def full(name: str) -> Array:
        return states[name].astype(np.float32)

    for c in CHECKPOINTS:
        context, answer = full(f"context_{c}"), full(f"answer_{c}")
        fitted = ridge(context[train], answer[train], input_scale(context[train]), how.penalty)
        rows = fit_by_row(fitted(context[test]), answer[test])
        yield f"r2_{c}", _r2(rows)
        yield f"top1_{c}", (rows["rank"] <= 1).mean()
        yield f"cosine_top1_{c}", (rows["cosine_rank"] <= 1).mean()
        bias = (answer - context)[train].mean(0, dtype=float)
        yield f"identity_bias_r2_{c}", _r2(fit_by_row(context[test] + bias, answer[test]))
    if (given := _direct_input(study, how, states)) is not None:
        for text, cell in {"own": "answer_post", "pre": "answer_post_on_pre_text"}.items():
            change = full(cell) - full("answer_pre")
            fitted = tuned_ridge(given[train], change[train], given[validation], change[validation])
            yield f"direct_r2_{text}_text", _r2(fit_by_row(fitted(given[test]), change[test]))
    terms = weights_and_text(*(states[name].mean(0, dtype=float) for name in REPLAYS))
    shift = np.sum(list(terms.values()), axis=0)
    yield from ((f"{name}_share", term @ shift / (shift @ shift)) for name, term in terms.items())
    moved = np.linalg.norm(full("context_post") - full("context_pre"), axis=1)
    yield "context_movement", np.median(moved / np.linalg.norm(full("context_pre"), axis=1))


def _r2(rows: dict[str, Array]) -> float:
    return 1 - rows["error"].sum() / rows["spread"].sum() if rows["spread"].any() else np.nan


def _direct_input(study: Study, how: Published, states: dict[str, Array]) -> Array | None:
    """None if the file lacks that pooling, which leaves two figures blank and harms nothing else."""
    stored, checkpoints = study.plan.stored, study.plan.checkpoints
    assert stored and checkpoints
    if how.direct_tensor is None:
        return states["context_pre"].astype(np.float32)
    path = stored_folder(study) / stored.states.answer_pre.path
    try:
        capture = read_capture(path, how.direct_tensor, checkpoints.layer, stored.width)
    except Unfit:
        return None
    given = capture.states[join(study.corpus.keys(), capture.keys)].astype(np.float32)
    return given if np.isfinite(given).all() else None


def preview(run: StageRun) -> None:
    """Maps on the stored fit rows. Half of the stored tune items pick the penalty; the rest are read."""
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
    position = pd.Index(run.study("stored").corpus.ids()).get_indexer(prompts.id)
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
