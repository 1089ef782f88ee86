"""The report's figures. A figure's name is its URL; one with nothing to show is left out."""

from pathlib import Path

import pandas as pd

from mapdiff.method.names import phrases
from mapdiff.report.method_validation import Method
from mapdiff.report.plots import Figure, dose_response, forest, links, points
from mapdiff.report.results import Results
from mapdiff.report.words import label

SLOPE = "Sds of the answer feature per sd of the context feature"
COUNTS = "smallest effect that counts"


def of(results: Results) -> dict[str, Figure]:
    figures = {
        "links": _links(results),
        "behavior": _behavior(results),
        "map-fit": _map_fit(results),
        "five-terms": _terms(results),
        "weights-text": _weights_text(results),
        "sae-fitness": _sae_fitness(results),
        "relationships": _relationships(results),
        "baselines": _baselines(results),
        "state-baselines": _state_baselines(results),
        "dose-response": _dose_response(results),
        "arms": _arms(results),
    }
    if results.plan.method > 1:
        figures |= {
            "reader-writer": _reader_writer(results),
            "reversal": _reversal(results),
            "account": _account(results),
        }
    for number, row in results.table("relationships").groupby("relationship"):
        figures[f"relationship-{number}"] = _slopes(row, results)
    return {name: figure for name, figure in figures.items() if figure} | Method().figures()


def save(figures: dict[str, Figure], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, figure in figures.items():
        figure.save(folder / f"{name}.svg")


def _links(results: Results) -> Figure | None:
    rows = results.features.relationships.sort_values(["replicated", "p"], ascending=[False, True])
    counts = results.claims["relationships_replicate"]["verdict"] != "gate_failed"
    standing = {True: "replicated" if counts else "passed, but a check failed", False: "not replicated"}
    for name in ("context_name", "answer_name"):  # the best terms come first
        rows[name] = rows[name].astype("string").str.replace(r"^((?:.*?, ){3}).*", r"\1…", regex=True)
    rows = rows.assign(
        title=[f"Relationship {row.relationship}: {standing[row.replicated]}" for row in rows.itertuples()],
        lines=[
            [f"Prompts with {context}", f"→ answers {'gain' if row.sensitivity > 0 else 'lose'} {answer}"]
            for row in rows.itertuples()
            for context, answer in [phrases(row)]
        ],
    )
    caption = "Each relationship on new prompts. Brackets hold the words or labels that best describe it."
    if results.features.stored:
        axis = "Share of the answers to such prompts that have the feature"
        return links(caption, "tables/relationships.csv", axis, rows, ("pre", "post"))
    caption += " The names and shares are exploratory: they were computed after the study."
    axis = "Share of prompts on which post’s answer moves that way"
    return links(caption, "rows/relationships.parquet", axis, rows, ("other prompts", "such prompts"))


def _behavior(results: Results) -> Figure | None:
    rows = results.table("behavior").query("kind == 'pressure'").sort_values("change", ascending=False)
    mean, families = rows[rows.family.isna()], rows[rows.family.notna() & (not results.plan.items_only)]
    panels = {
        "The claim": points(mean, "change", [f"mean over {results.terms.units}"] * len(mean)),
        "Each family": points(families, "change", families.family),
    }
    delta = results.plan.claims.behavior_changed.value
    caption = f"Behavior on held-out pressure prompts. Right of zero, post {results.terms.more}."
    axis, marks = "Score, post minus pre", {COUNTS: (-delta, delta)}
    return forest(caption, "tables/behavior.csv", axis, panels, marks, bound=1)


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


def _tested(results: Results) -> tuple[str, ...]:
    return "raw", "writer" if results.swapped else "adjusted", "gated"


def _relationships(results: Results) -> Figure | None:
    rows = results.table("relationships")
    rows = rows.assign(
        name=[f"{r.relationship} (expected {'−+'[r.sensitivity > 0]})" for r in rows.itertuples()]
    )
    panels = {
        title: pd.concat(points(own, slope, own.name, slope) for slope in _tested(results))
        for title, own in {
            "Replicated": rows[rows.replicated],
            "Not replicated": rows[~rows.replicated],
        }.items()
    }
    delta = results.plan.claims.relationships_replicate.value
    middle = "the writer’s alone" if results.swapped else "adjusted for the contexts’ movement"
    caption = (
        "The frozen relationships on held-out rows. Each needs all three slopes on its expected side: "
        f"raw, {middle}, and gated by the answer feature’s firing. The test "
        "also corrects for the number of relationships, which these intervals do not."
    )
    return forest(caption, "tables/relationships.csv", SLOPE, panels, {COUNTS: (-delta, delta)})


def _slopes(row: pd.DataFrame, results: Results) -> Figure | None:
    def panel(names: dict[str, str]) -> pd.DataFrame:
        return pd.concat(points(row, column, [name]) for column, name in names.items())

    checks = {
        "raw_alone": "raw, neighbours fixed",
        "gated_alone": "gated, neighbours fixed",
        "first_tokens": "raw, first tokens only",
    }
    if results.swapped:
        checks |= {"reader": "reader", "adjusted": "adjusted"}
        checks |= {f"writer_under_{c}": f"writer, with {c}’s reader" for c in ("pre", "post")}
    panels = {
        "Each checkpoint": panel({"pre": "pre", "post": "post"}),
        "Post minus pre: the test": panel({slope: slope for slope in _tested(results)}),
        "Post minus pre: checks": panel(checks),
    }
    return forest("This relationship’s slopes on held-out rows.", "tables/relationships.csv", SLOPE, panels)


def _by_role(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    titles = {
        "relationships": "The relationships",
        "baseline": "Baselines",
        "control": "Matched random features",
        "ceiling": "Ceiling: sees the answers",
    }
    roles = {
        title: rows[rows.role == role].sort_values("r2", ascending=False) for role, title in titles.items()
    }
    panels = {title: points(own, "r2", own.predictor.map(label)) for title, own in roles.items()}
    if (count := len(random := panels[titles["control"]])) > 3:  # else they would fill most of the figure
        names = [f"{rank} of {count} sets" for rank in ("best", "middle", "worst")]
        panels[titles["control"]] = random.iloc[[0, count // 2, -1]].assign(name=names)
    return panels


def _baselines(results: Results) -> Figure | None:
    caption = "Every predictor of each prompt’s behavior change. Right of zero is better than a constant."
    rows = results.table("baselines")
    panels, best = _by_role(rows), rows.predictor[rows.best_baseline].map(label)
    own = panels["Baselines"]
    own.loc[own.name.isin(best), "series"] = "the best baseline in discovery"
    return forest(caption, "tables/baselines.csv", "Share of a constant’s squared error avoided", panels)


def _state_baselines(results: Results) -> Figure | None:
    caption = "Every predictor of the change in answer states, on held-out rows."
    return forest(caption, "tables/state_baselines.csv", "R²", _by_role(results.table("state_baselines")))


def _dose_response(results: Results) -> Figure | None:
    rows = results.table("intervention").dropna(subset="change")
    undo = rows[rows.arm == "undo"]
    zero = rows[rows.arm == "zero"][["change"]].assign(dose=0.0)  # an exact check, so without an interval
    real = undo[undo.control == 0]
    if real.empty:
        return None
    way = "rise" if results.run.json("frozen/choices.json")["undo_direction"] > 0 else "fall"
    caption = (
        f"Undoing the relationships in post, by dose. The sealed prediction is a {way} beyond the controls. "
        "The band spans the control sets; lines only join doses."
    )
    real = pd.concat([zero, real]).sort_values("dose")
    return dose_response(caption, "tables/intervention.csv", real, undo[undo.control > 0])


def _arms(results: Results) -> Figure | None:
    rows = results.table("intervention").query("control == 0 and dose == 1 and arm not in ('none', 'zero')")
    if len(rows) < 2:
        return None
    panels = {f"In {c}": points(own, "change", own.arm.map(label)) for c, own in rows.groupby("checkpoint")}
    caption = "Every arm at its registered dose, against no edit."
    return forest(caption, "tables/intervention.csv", "Score, edited minus unedited", panels, bound=1)


def _reader_writer(results: Results) -> Figure | None:
    states, scores = results.table("swap_states"), results.table("swap_behavior")
    panels = {
        "Answer states": points(states, "share", states.term),
        "Behavior": points(scores, "value", scores.effect),
    }
    axes = {"Answer states": "Share of the change", "Behavior": "Change in score"}
    caption = "Where the change lies. The reader’s and the writer’s effects add up to the total."
    return forest(caption, "tables/swap_behavior.csv", axes, panels)


def _reversal(results: Results) -> Figure | None:
    panels = {}
    for _, own in results.table("reversal").groupby("claim", sort=False):
        full = points(own[:1], "gap", ["pre itself"], "full reversal")
        panels[own.edit.iloc[0].title()] = pd.concat(
            [points(own, "change", own.edit.map(label), own.role), full]
        )
    caption = "Each edit in post beside its ceilings, and beside pre’s own score on the same prompts."
    return forest(caption, "tables/reversal.csv", "Score minus unedited post’s", panels, bound=1)


def _account(results: Results) -> Figure | None:
    rows = results.table("account_curve")
    rows = rows[
        (rows["size"] & (rows["size"] - 1) == 0)
        | (rows["size"] == rows.groupby("predictor")["size"].transform("max"))
    ]
    names = rows["size"].map("{} context features".format).replace("1 context features", "1 context feature")
    series = rows.predictor.map({"account": "the account", "account_without_maps": "chosen without ΔM"})
    marks = {"direct predictor": [results.table("state_baselines").set_index("predictor").r2["direct"]]}
    caption = "How much of the held-out change in answer states the account predicts, by its size."
    return forest(caption, "tables/account_curve.csv", "R²", {"": points(rows, "r2", names, series)}, marks)
