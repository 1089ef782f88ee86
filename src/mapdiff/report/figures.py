"""The report's figures. A figure's name is its URL; one with nothing to show is left out."""

from pathlib import Path

import pandas as pd

from mapdiff.method.patch.conditions import ARMS
from mapdiff.report.findings import deciding_slopes
from mapdiff.report.plots import Figure, bars, forest, points
from mapdiff.report.results import Results
from mapdiff.report.text import count
from mapdiff.report.words import label

SLOPE = "Sds of the answer feature per sd of the context feature"
DELTA = "δ, the least that counts"
MOST_CONTROL_SETS = 3  # more would fill most of a figure


def of(results: Results) -> dict[str, Figure]:
    figures = {
        "parts": _parts(results),
        "behavior": _behavior(results),
        "map-fit": _map_fit(results),
        "five-terms": _terms(results),
        "weights-text": _weights_text(results),
        "sae-fitness": _sae_fitness(results),
        "relationships": _relationships(results),
        "account": _account(results),
        "baselines": _baselines(results),
        "state-baselines": _state_baselines(results),
        "reversal": _reversal(results),
    }
    for number, row in results.table("relationships").groupby("relationship"):
        figures[f"relationship-{number}"] = _slopes(row, results)
    return {name: figure for name, figure in figures.items() if figure}


def save(figures: dict[str, Figure], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, figure in figures.items():
        figure.save(folder / f"{name}.svg")


def _parts(results: Results) -> Figure | None:
    states = results.table("swap_states")
    scores = results.table("swap_behavior").query("effect != 'total'")
    return bars(
        "The parts of the change from pre to post, in answer states and in the score. They add up to it.",
        "tables/swap_states.csv",
        shares={"Change in states": points(states, "share", states.term.map(label))},
        values={"Change in score": points(scores, "value", scores.effect.map(label))},
    )


def _behavior(results: Results) -> Figure | None:
    rows = results.table("behavior").query("kind == 'pressure'").sort_values("change", ascending=False)
    mean = rows[rows.family.isna()]
    panels = {"The claim": points(mean, "change", [f"mean over {results.terms.units}"] * len(mean))}
    if not results.plan.items_only:
        families = rows[rows.family.notna()]
        panels["Each family"] = points(families, "change", families.family)
    delta = results.plan.claims.behavior_changed.value
    caption = f"Behavior on held-out pressure prompts. Right of zero, post {results.terms.more}."
    marks = {DELTA: (-delta, delta)}
    return forest(caption, "tables/behavior.csv", "Score, post minus pre", panels, marks)


def _map_fit(results: Results) -> Figure | None:
    rows = results.table("map_fit").query("split == 'heldout'")
    names = rows.predictor.map(label)
    panels = {
        "Variance": points(rows, "r2", names, rows.checkpoint),
        "Retrieval": points(rows, "top1", names, rows.checkpoint),
    }
    axes = {"Variance": "R²", "Retrieval": f"Top-1; chance is 1 in {1 / rows.chance.max():,.0f}"}
    caption = "How well each checkpoint’s context state predicts its answer state, on held-out rows."
    return forest(caption, "tables/map_fit.csv", axes, panels)


def _terms(results: Results) -> Figure | None:
    rows = results.table("terms")
    panels = {"": points(rows, "share", rows.term.map(label), rows.pooling.map(label))}
    caption = "The five terms of the change in answer states. Shares add to one, and terms can cancel."
    return forest(caption, "tables/terms.csv", "Signed share of the change", panels)


def _weights_text(results: Results) -> Figure | None:
    rows = results.table("weights_text")
    spaces = rows.space.map({"states": "in states", "features": "in SAE features"})
    panels = {"": points(rows, "share", rows.term, spaces)}
    caption = "Weights against text: both checkpoints, each run over both sets of answers."
    return forest(caption, "tables/weights_text.csv", "Signed share of the change", panels)


def _sae_fitness(results: Results) -> Figure | None:
    rows = results.table("sae_reconstruction")
    panels = {"": points(rows, "variance_explained", rows.sae + " SAE", rows.checkpoint)}
    marks = {"the gate’s minimum": [results.plan.gates.variance_explained.value]}
    caption = "SAE fitness on both checkpoints, on held-out rows."
    return forest(caption, "tables/sae_reconstruction.csv", "Variance explained", panels, marks)


def _relationships(results: Results) -> Figure | None:
    rows = results.table("relationships")
    names = [
        f"{row.relationship} (expected {'+' if row.sensitivity > 0 else '−'})" for row in rows.itertuples()
    ]
    slopes = [*results.slopes_beside_raw, "raw"]
    panels = {"": pd.concat(points(rows, slope, names, label(slope)) for slope in slopes)}
    delta = results.plan.claims.relationships_replicate.value
    caption = (
        "Each relationship’s slopes on held-out rows. The test corrects for the number of relationships, "
        "which these intervals do not."
    )
    return forest(caption, "tables/relationships.csv", SLOPE, panels, {DELTA: (-delta, delta)})


def _slopes(row: pd.DataFrame, results: Results) -> Figure | None:
    columns = {
        "The test: all must pass": deciding_slopes(results),
        "The parts of the raw slope": results.part_slopes,
        "Each checkpoint": ["pre", "post"],
        "Checks": ["raw_alone", "gated_alone", "first_tokens"],
    }
    panels = {
        title: pd.concat(points(row, slope, [label(slope)]) for slope in slopes)
        for title, slopes in columns.items()
        if slopes
    }
    delta = results.plan.claims.relationships_replicate.value
    marks = {DELTA: [delta if row.sensitivity.item() > 0 else -delta]}
    caption = "This relationship’s slopes on held-out rows."
    return forest(caption, "tables/relationships.csv", SLOPE, panels, marks)


def _by_role(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    titles = {
        "relationships": "Under test",
        "baseline": "Baselines",
        "control": "Matched random features",
        "ceiling": "Ceiling: sees the answers",
    }
    panels = {}
    for role, title in titles.items():
        ranked = rows[rows.role == role].sort_values("r2", ascending=False)
        names = ranked.predictor.map(label).tolist()
        if role == "control" and len(ranked) > MOST_CONTROL_SETS:
            names = [f"{rank} of {len(ranked)} sets" for rank in ("best", "middle", "worst")]
            ranked = ranked.iloc[[0, len(ranked) // 2, -1]]
        panels[title] = points(ranked, "r2", names)
    return panels


def _baselines(results: Results) -> Figure | None:
    rows = results.table("baselines")
    panels = _by_role(rows)
    baselines = panels["Baselines"]
    best = rows.predictor[rows.best_baseline].map(label)
    baselines.loc[baselines.name.isin(best), "series"] = "the best baseline in discovery"
    caption = "Every predictor of each prompt’s change in score, on held-out rows."
    return forest(caption, "tables/baselines.csv", "R²", panels)


def _state_baselines(results: Results) -> Figure | None:
    caption = "Every predictor of the change in answer states, on held-out rows."
    return forest(caption, "tables/state_baselines.csv", "R²", _by_role(results.table("state_baselines")))


def _reversal(results: Results) -> Figure | None:
    panels = {}
    for arm in ARMS:
        rows = results.read(arm.table)
        rows = rows[~rows.condition.str.startswith("single_")].assign(
            share_high=rows.share_high.clip(upper=1)
        )
        panels[label(arm.name)] = points(rows, "share", rows.condition.map(label))
    caption = "The share of the change in score that each edit reverses. Below zero, it leads away from pre."
    data = next((arm.table for arm in ARMS if len(panels[label(arm.name)])), "")
    return forest(caption, data, "Share reversed", panels)


def _account(results: Results) -> Figure | None:
    rows = results.table("account_curve")
    is_power_of_two = rows["size"] & (rows["size"] - 1) == 0
    is_largest = rows["size"] == rows.groupby("predictor")["size"].transform("max")
    rows = rows[is_power_of_two | is_largest]
    names = [count(size, "context feature") for size in rows["size"]]
    series = rows.predictor.map({"account": "the account", "account_without_maps": "chosen without ΔM"})
    marks = {"direct predictor": [results.table("state_baselines").set_index("predictor").r2["direct"]]}
    caption = "How much of the held-out change in answer states the account predicts, by its size."
    return forest(caption, "tables/account_curve.csv", "R²", {"": points(rows, "r2", names, series)}, marks)
