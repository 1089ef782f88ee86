"""Fitting a study's predictors before the freeze, and loading them after it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapdiff.method.arms.parts import trusted_arms
from mapdiff.method.arms.swap import arm_scores
from mapdiff.method.behavior import behavior_change
from mapdiff.method.features.codes import Saes, matched_controls
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.fit import MapPair, load_maps
from mapdiff.method.predict.account import ACCOUNT, WITHOUT_MAPS, load_accounts, sensitivities
from mapdiff.method.predict.predictors import (
    PREDICTORS,
    TWIN,
    PredictorInputs,
    Predictors,
    Terms,
    fit_predictors,
    predictors_as_arrays,
    predictors_from_arrays,
)
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.method.splits import Split, load_split
from mapdiff.record.column_types import finite, table, text
from mapdiff.record.run import Run
from mapdiff.record.schemas import register
from mapdiff.runner.stage_run import StageRun
from mapdiff.stats import ngrams
from mapdiff.stats.arrays import Array

CHOICES = "frozen/choices.json"
NGRAM_TERMS = "frozen/ngrams.json"
DISCOVERY_PREDICTIONS = "frozen/prediction_rows.parquet"
register(
    {
        DISCOVERY_PREDICTIONS: table(
            "id", text("id"), finite("predicted constant_error twin_error baseline_error")
        )
    }
)

MOST_NGRAMS = 2000


def freeze_predictors(run: StageRun) -> None:
    """Fit and store the predictors, and the choice of the best baseline with every baseline's error."""
    settings = run.plan.relationships
    maps = load_maps(run)
    fit = load_split(run, "fit")
    discovery = load_split(run, "discovery")
    rows = discovery.encoded(load_saes(run))

    public = pd.concat([fit.prompts, discovery.prompts]).query("not private")
    vocabulary = ngrams.vocabulary(
        [*map(ngrams.ngrams, public.prompt)], public.item.to_numpy(str), MOST_NGRAMS
    )
    run.write_json(NGRAM_TERMS, {"format": 1, "terms": vocabulary})

    accounts = load_accounts(run)
    account = accounts[ACCOUNT].terms(rows)
    account_features = account.context_feature.to_numpy()
    control_sets = matched_controls(
        rows.context, account_features, settings.control_sets, run.rng("account controls")
    )

    def through_the_maps(context_features: Array) -> pd.DataFrame:
        """The account's refitted weights would absorb S, and leave it no different from its rival."""
        pairs = account.assign(context_feature=context_features)
        return pairs.assign(sensitivity=sensitivities(pairs, maps.operator_change, rows.saes))

    terms = Terms(
        relationships=run.table(CANDIDATES),
        account=through_the_maps(account_features),
        without_maps=accounts[WITHOUT_MAPS].terms(rows),
        controls=[through_the_maps(control) for control in control_sets],
    )
    change = behavior_change(run, discovery.prompts, "development")
    predictors, errors = fit_predictors(
        terms,
        fit=_inputs(fit, rows.saes, maps, vocabulary),
        tune=_inputs(load_split(run, "tune"), rows.saes, maps, vocabulary),
        discovery=replace(
            _inputs(discovery, rows.saes, maps, vocabulary),
            twin_change=_twin_change(run, discovery, "development"),
        ),
        behavior_change=change,
        firing_floor=settings.firing_floor.value,
        seed=run.plan.seed,
    )
    run.write_arrays(PREDICTORS, predictors_as_arrays(predictors))

    by_row = pd.DataFrame()  # for the power analysis
    if ACCOUNT in predictors.of_behavior:
        scored = ~np.isnan(change)
        account_codes = rows.context.mean(account_features)[scored]
        constant_error = change[scored] - change[scored].mean()
        by_row = pd.DataFrame(
            {
                "id": discovery.prompts.id[scored],
                "predicted": predictors.of_behavior[ACCOUNT](account_codes)[:, 0],
                "constant_error": constant_error,
                "twin_error": errors.get(TWIN, constant_error),
                "baseline_error": errors[str(predictors.best_baseline)],
            }
        )
    run.write_table(DISCOVERY_PREDICTIONS, by_row)
    mean_errors = {name: float(np.mean(error**2)) for name, error in errors.items()}
    run.write_json(
        CHOICES, {"format": 2, "best_baseline": predictors.best_baseline, "baseline_errors": mean_errors}
    )


def load_predictors(run: Run) -> Predictors:
    return predictors_from_arrays(run.arrays(PREDICTORS), run.json(CHOICES)["best_baseline"])


def predictor_inputs(run: Run, heldout: Split) -> PredictorInputs:
    """What the frozen predictors read of the held-out rows."""
    inputs = _inputs(heldout, load_saes(run), load_maps(run), run.json(NGRAM_TERMS)["terms"])
    return replace(inputs, twin_change=_twin_change(run, heldout, "heldout"))


def _twin_change(run: Run, split: Split, part: str) -> Array | None:
    """Where the twin's answer has no score, it predicts no change."""
    if "twin" not in trusted_arms(run):
        return None
    scored = arm_scores(run, split.prompts, part)
    return (scored.twin - scored.pre).fillna(0).to_numpy(float)


def _inputs(split: Split, saes: Saes, maps: MapPair, vocabulary: list[str]) -> PredictorInputs:
    texts = split.prompts.prompt.mask(split.prompts.private, "")  # a private prompt's text is withheld
    return PredictorInputs(
        split.encoded(saes), maps, ngrams.presence([*map(ngrams.ngrams, texts)], vocabulary)
    )
