"""The account and its rivals: fitting them, and how much of the held-out change they predict."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.engine.stage_run import StageRun
from mapdiff.maths import names
from mapdiff.maths.account import Account, fit_account
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.goodness import fit_by_row
from mapdiff.maths.predictors import WITHOUT_MAPS, role
from mapdiff.rules.method1.paths import BASELINES, PREDICTIONS
from mapdiff.rules.method1.predictions import Predictions
from mapdiff.stages.artifacts import load_maps, load_predictors, load_saes, load_split
from mapdiff.stages.maps import fit_figures
from mapdiff.store.table_io import validated

ACCOUNTS, NGRAMS = "frozen/accounts.safetensors", "frozen/ngrams.json"
NAMES = ("account", WITHOUT_MAPS)
MOST_NGRAMS = 2000


def account(run: StageRun) -> None:
    """On the fit and tune rows, which are all that the rival predictors of Δa get."""
    how, saes, floor = run.plan2.account, load_saes(run), run.plan.relationships.firing_floor.value
    fit, tune, discovery = (load_split(run, split) for split in ("fit", "tune", "discovery"))
    rows, seen = Encoded(fit.states.join(tune.states), saes), discovery.encoded(saes)
    live = seen.context.live_on_either(floor), seen.answer.live_on_either(floor)
    arrays: dict[str, Array] = {}
    for name, change in zip(NAMES, (load_maps(run).operator_change, None), strict=True):
        found = fit_account(
            rows, live, change, (how.context_features, how.answer_features), run.rng("account")
        )
        arrays |= {f"{name}/{part}": value for part, value in vars(found).items()}
    run.write_arrays(ACCOUNTS, arrays)
    prompts = pd.concat([fit.prompts, discovery.prompts]).query("not private")
    terms = names.vocabulary([*map(names.ngrams, prompts.prompt)], prompts.item.to_numpy(str), MOST_NGRAMS)
    run.write_json(NGRAMS, {"format": 1, "terms": terms})


def load_accounts(run: StageRun) -> dict[str, Account]:
    arrays = run.arrays(ACCOUNTS)
    return {name: Account(*(arrays[f"{name}/{part}"] for part in Account.__annotations__)) for name in NAMES}


def ngrams_of(run: StageRun, prompts: pd.DataFrame) -> sparse.csr_array:
    """The frozen n-grams in each prompt, [n, terms]. A private prompt's text is withheld, so it has none."""
    return names.presence(
        [*map(names.ngrams, prompts.prompt.mask(prompts.private, ""))], run.json(NGRAMS)["terms"]
    )


def state_baselines(run: StageRun) -> None:
    heldout, accounts = load_split(run, "heldout"), load_accounts(run)
    rows = heldout.encoded(load_saes(run))
    change, clusters = rows.states.answer_change, rows.states.clusters

    def predictions() -> Iterator[tuple[str, Array]]:
        yield from load_predictors(run).states(rows, load_maps(run), ngrams_of(run, heldout.prompts))
        yield from ((name, own.predict(rows)) for name, own in accounts.items())

    by_row = {name: fit_by_row(predicted, change) for name, predicted in predictions()}
    table = [
        {"predictor": name, "role": role(name), **fit_figures(own, clusters)} for name, own in by_row.items()
    ]
    run.write_table("tables/state_baselines.csv", pd.DataFrame(table))
    spread, curve = by_row["direct"]["spread"], list[dict[str, Any]]()
    for name, own in accounts.items():
        for size in range(len(set(own.context))):
            error = np.square(own.predict(rows, size) - change).sum(1)
            share = clusters.ratio(spread - error, spread - by_row["direct"]["error"]).columns(
                "share_of_direct"
            )
            curve.append(
                {"predictor": name, "size": size + 1}
                | clusters.explained(error, spread).columns("r2")
                | share
            )
    run.write_table("tables/account_curve.csv", pd.DataFrame(curve))


def baselines(run: StageRun) -> None:
    heldout = load_split(run, "heldout")
    rows, ngrams = heldout.encoded(load_saes(run)), ngrams_of(run, heldout.prompts)
    wide = pd.DataFrame(load_predictors(run).behavior(rows, load_maps(run), ngrams), index=heldout.prompts.id)
    by_row = validated(
        PREDICTIONS, wide.melt(var_name="predictor", value_name="predicted", ignore_index=False).reset_index()
    )
    run.write_table(PREDICTIONS, by_row)
    run.write_table(BASELINES, Predictions(run, by_row, heldout.prompts).table())
