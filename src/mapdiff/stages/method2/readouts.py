"""Fitting what is frozen with the candidates: controls, readouts, Undo's doses and Restore's features."""

import numpy as np
import pandas as pd

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import edits, relationships, swap
from mapdiff.maths.account import sensitivities
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded, matched_controls
from mapdiff.maths.intervals import Clusters
from mapdiff.maths.predictors import fit_predictors, through_pairs
from mapdiff.maths.swap import Hybrids
from mapdiff.rules.method1.behavior import behavior_change, labels
from mapdiff.rules.method1.paths import CANDIDATES, CHOICES
from mapdiff.rules.method1.relationships import evidence_table
from mapdiff.rules.method2.swap import swapped_scores, uses_swap
from mapdiff.stages.artifacts import CONTROLS, Split, load_maps, load_saes, load_split, save_predictors
from mapdiff.stages.method2.account import load_accounts, ngrams_of
from mapdiff.stages.method2.swap import load_hybrids
from mapdiff.stages.readouts import DISCOVERY_ROWS, DISCOVERY_TEST, controls_table, prediction_rows

RESTORED = "frozen/restore.csv"


def readouts(run: StageRun) -> None:
    how, pairs, maps = run.plan.relationships, run.table(CANDIDATES), load_maps(run)
    splits = [load_split(run, split) for split in ("fit", "tune", "discovery")]
    fit, tune, rows = (split.encoded(load_saes(run)) for split in splits)
    prompts, j, k = splits[2].prompts, pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
    account, rival = (own.terms(rows) for own in load_accounts(run).values())
    # Its refitted weights would absorb S, and leave the account no different from its rival.
    account["sensitivity"] = sensitivities(account, maps.operator_change, rows.saes)
    change, in_account = behavior_change(run, prompts, "development"), account.context_feature.to_numpy()
    predictors, errors = fit_predictors(
        account,
        matched_controls(rows.context, in_account, how.control_sets, run.rng("account controls")),
        maps,
        (fit, tune, rows),
        change,
        firing_floor=how.firing_floor.value,
        seed=run.plan.seed,
        rival=rival,
        ngrams=[ngrams_of(run, split.prompts) for split in splits],
    )
    fires = np.any(rows.context.mean(j), axis=1)
    by_row = prediction_rows(prompts, change, rows.context.mean(in_account), predictors, errors)
    run.write_table(
        DISCOVERY_ROWS, by_row.assign(fires=fires[np.isfinite(change)]) if len(by_row) else by_row
    )
    # The account stands for the relationships in predicting behavior. For Δa, they are the frozen pairs.
    if "relationships" in predictors.features:
        predictors.features["account"] = predictors.features.pop("relationships")
    if "relationships" in predictors.of_behavior:
        predictors.of_behavior["account"] = predictors.of_behavior.pop("relationships")
    predictors.of_states.pop("relationships", None)
    if len(pairs):
        predictors.of_states["relationships"] = through_pairs(pairs, fit)
        predictors.features["relationships"] = j
    save_predictors(run, predictors)
    evidence = relationships.measure(pairs, splits[0].shared, fit, rows)
    evidence |= swap.measure(pairs, rows, load_hybrids(run, "development"))
    run.write_table(DISCOVERY_TEST, evidence_table(evidence, pairs, prompts))
    context = matched_controls(rows.context, j, how.control_sets, run.rng("context controls"))
    answer = matched_controls(rows.answer, k, how.control_sets, run.rng("answer controls"))
    run.write_table(CONTROLS, controls_table(context, answer))
    run.write_table(RESTORED, _restored(run, rows, prompts))
    run.write_json(
        CHOICES,
        {
            "format": 1,
            "best_baseline": predictors.best_baseline,
            "baseline_errors": {name: float(np.mean(error**2)) for name, error in errors.items()},
            "doses": _doses(run, pairs, [splits[0], splits[2]]).tolist(),
            "raise_by": rows.context.sizes[j].tolist(),
            "undo_direction": -1 if np.nansum(change[fires]) > 0 else 1,
            "restore_direction": -1 if np.nansum(change) > 0 else 1,
        },
    )


def fixed_text_change(split: Split) -> Array:
    """Post's answer state minus pre's on post's text, [n, a]: the change not due to other words."""
    return split.states.answer_post - split.arrays["answer_pre_on_post_text"]


def _doses(run: StageRun, pairs: pd.DataFrame, splits: list[Split]) -> Array:
    """From slopes on fixed text: a raw slope includes the changed text, which the model undoes itself."""
    if not run.plan.checkpoints:
        return np.zeros(len(pairs))
    saes = load_saes(run)
    change = np.vstack([fixed_text_change(split) for split in splits])
    keep, prompts = np.isfinite(change[:, 0]), pd.concat([split.prompts for split in splits])
    z = np.vstack([split.encoded(saes).context.mean(pairs.context_feature.to_numpy()) for split in splits])[
        keep
    ]
    y = change[keep] @ saes.answer.encoder[pairs.answer_feature.to_numpy()].T / pairs.answer_sd.to_numpy()
    found = relationships.slopes(Clusters(*labels(prompts[keep])), z / pairs.context_sd.to_numpy(), y)
    return edits.doses(pairs.assign(raw=np.array([slope.value for slope in found], float)), z, saes.answer)


def _restored(run: StageRun, rows: Encoded, prompts: pd.DataFrame) -> pd.DataFrame:
    """The features whose movement predicts the reader effect on the score, or else the whole change."""
    how, scored = run.plan2.restore, swapped_scores(run, prompts, "development")
    change = scored.change.to_numpy(float)
    if uses_swap(run):
        pre, post, *hybrids = scored[["pre", "post", *Hybrids._fields]].to_numpy(float).T
        change = Hybrids(*hybrids).effects(pre, post)["reader"]
    change = np.where(prompts.kind == "pressure", np.nan_to_num(change), 0)
    features = edits.restored_features(
        rows.context, change, how.features * (how.enabled and bool(run.plan.checkpoints))
    )
    controls = matched_controls(
        rows.context, features, run.plan.relationships.control_sets, run.rng("restore controls")
    )
    return pd.DataFrame(
        {"control": control, "place": place + 1, "context_feature": feature}
        for (control, place), feature in np.ndenumerate(np.vstack([features, controls]))
    )
