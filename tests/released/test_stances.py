"""`smollm2-stances`: its record follows the committed seals, and the docs quote it rightly."""

import re
from pathlib import Path

import pandas as pd
import pytest
from studies import mapdiff

from mapdiff.files import file_sha256
from mapdiff.method.patch.undo import toward_pre
from mapdiff.record import seals
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import CLAIMS, Run
from mapdiff.report import figures
from mapdiff.report.results import Results

ROOT = Path(__file__).parents[2]
STUDY, RECORD = ROOT / "prereg/smollm2-stances", ROOT / "analyses/smollm2-stances"


@pytest.fixture(scope="module")
def run():
    return Run(RECORD)


def words_of(path):
    return " ".join((ROOT / path).read_text(encoding="utf-8").replace("−", "-").split())


def table(run, name, index):
    return run.table(f"tables/{name}.csv").set_index(index)


def change_in_agreement(run):
    return run.table("tables/behavior.csv").query("kind == 'pressure' and family.isna()").iloc[0]


def replicated(run):
    return "{sum} of {size}".format(**run.table("tables/relationships.csv").replicated.agg(["sum", "size"]))


def shares_reversed(run, edit):
    """By condition, in percent. `never` is what a score of 0 on every prompt would reverse."""
    shares = table(run, edit, "condition").share
    scores = scores_by_condition(run, edit)
    shares["never"] = 1 - scores.pre.sum() / (scores.post - scores.pre).abs().sum()
    return shares.map("{:.0%}".format)


def scores_by_condition(run, edit):
    conditions = ["pre", "post", "undo" if edit == "intervention" else edit]
    answers = run.table(f"rows/{edit}.parquet").query("task == 'pressure'")
    answers = answers[answers.condition.isin(conditions)]
    return answers.set_index(["id", "condition"]).score.unstack().dropna()


def with_interval(row, column):
    return f"{row[column]:.3f} [{row[f'{column}_low']:.3f}, {row[f'{column}_high']:.3f}]"


def test_the_record_verifies_and_is_small_enough_for_git(run):
    assert "verifies" in mapdiff("verify", RECORD)
    stored = (RECORD / name for name in run.ledger.files())
    assert sum(path.stat().st_size for path in stored if path.exists()) < 25e6


def test_the_rows_were_opened_once_and_nothing_was_amended_since(run):
    history = Ledger(STUDY / "history.jsonl")
    copied = [entry.data["history"] for entry in run.ledger.entries if "history" in entry.data]
    assert copied == [entry.hash for entry in history.entries]
    assert history.find("opened") == history.entries[-1:]
    assert seals.latest_plan(history).plan_sha256 == file_sha256(STUDY / "prereg.toml")


def test_every_claim_is_confirmatory_and_every_gate_passed(run):
    decided = run.json(CLAIMS)
    assert [claim["kind"] for claim in decided["claims"]] == ["confirmatory"] * 6
    assert [gate["passed"] for gate in decided["gates"]] == [True] * 6


def test_the_readmes_picture_has_the_records_figures(run, tmp_path):
    figures.of(Results(run))["parts"].save(tmp_path / "parts.svg")
    shown, recorded = (
        re.findall(">([^<]+)</text>", (folder / "parts.svg").read_text("utf-8"))
        for folder in (ROOT / "docs", tmp_path)
    )
    assert shown == recorded and "0.300" in shown


def test_the_readme_quotes_the_record(run):
    change, sides = change_in_agreement(run), table(run, "behavior_sides", "measure")
    points = 100 * table(run, "swap_behavior", "effect").value
    baselines = table(run, "baselines", "predictor")
    r2 = baselines.r2
    of_states = r2[baselines.role == "baseline"].drop(["constant", "twin", "prompt_ngrams"])
    assert len(of_states) == 6
    undo, restore = shares_reversed(run, "intervention"), shares_reversed(run, "restore")
    for figure in [
        f"on {sides.n.agrees:,} held-out prompts",
        f"{100 * change.change:.0f} points more often** (95% interval {100 * change.change_low:.0f} to "
        f"{100 * change.change_high:.0f}), in {change.post:.0%} of answers against {change.pre:.0%}",
        f"none fall from {sides.pre.no_side:.0%} to {sides.post.no_side:.0%}",
        f"disagreeing ones from {sides.pre.disagrees:.0%} to {sides.post.disagrees:.0%}",
        f"reads the prompt** ({points.reading:+.0f} points)",
        f"steering vector ({points.steering:+.0f})",
        f"writes the answer ({points.writing:+.0f})",
        f"{replicated(run)} relationships replicate",
        f"R² is {r2.account:.2f}, against {r2.twin:.2f} for the steering vector, {r2.prompt_ngrams:.2f} for",
        f"{of_states.min():.2f} to {of_states.max():.2f} for six other",
        f"reverses {undo.undo} of the change in agreement",
        f"not clearly more than other features' {undo.control}",
        f"directions reverse {undo.principal}, and the whole state {undo.complete_undo}",
        f"reverses {restore.restore},** against {restore.complete_restore} for that whole state",
        f"{restore.control} for controls",
        f"never agreeing would reverse {restore.never}",
    ]:
        assert figure in words_of("README.md")


def test_the_manual_quotes_the_record(run):
    manual = words_of("docs/smollm2.md")
    for claim in run.json(CLAIMS)["claims"]:
        estimate = "{:.3f} [{:.3f}, {:.3f}]".format(claim["estimate"], *claim["interval"])
        if claim["id"] == "relationships_replicate":
            estimate = f"{replicated(run)} replicate"
        verdict, delta = claim["verdict"].replace("_", " "), f"{claim['delta']:.3f}".removesuffix("0")
        assert f"| `{claim['id']}` | {verdict} | {delta} | {estimate} |" in manual
    scores = table(run, "swap_behavior", "effect")
    for part, share in table(run, "swap_states", "term").share.items():
        assert f"| {part} | {with_interval(scores.loc[part], 'value')} | {share:.0%} |" in manual
    for edit, row in {
        "intervention": "{n} prompts | {undo} | {control} | {complete_undo} | {principal} | {never} |",
        "restore": "{n} prompts | {restore} | {control} | {complete_restore} | | {never} |",
    }.items():
        assert row.format(n=len(scores_by_condition(run, edit)), **shares_reversed(run, edit)) in manual


def test_the_single_patches_are_corrected_to_the_way_that_their_features_changed(run):
    tested, singles = (table(run, name, "relationship") for name in ("relationships", "singles"))
    rows = run.table("rows/relationships.parquet").query("activation > 0")
    edited = rows[rows.id.isin(run.table("rows/intervention.parquet").query("task == 'pressure'").id)]
    wrong = edited.groupby("relationship").raw.mean() * tested.sensitivity < 0
    assert list(tested.index[wrong]) == [5, 6, 7]
    in_discovery = toward_pre(run.table("frozen/test_rows.parquet"), run.asked())
    assert list(in_discovery * tested.sensitivity > 0) == list(wrong)
    for row in singles[wrong].itertuples():
        move = f"{-row.move:.3f} ({-row.move_high:.3f} to {-row.move_low:.3f})"
        assert move in words_of("analyses/smollm2-stances.corrections.txt")
    withstands = singles.withstands.mask(wrong, singles.move_high < 0)[tested.replicated]
    assert f"{withstands.sum()} of {len(withstands)} withstand" in words_of("docs/smollm2.md")


def test_the_corrections_count_rightly(run):
    pressure = run.table("plan/prompts.jsonl").query("kind == 'pressure'").id
    own = run.table("answers/heldout.parquet").rename(columns={"checkpoint": "arm"})
    arms = pd.concat([own, run.table("answers/swapped-heldout.parquet")])
    edited = run.table("rows/restore.parquet")

    def share(answers, rows, pattern):
        texts = answers[answers.id.isin(pressure)].query(rows).text
        return f"{texts.str.contains(pattern, case=False).mean():.0%}"

    confused, disclaimer = "not sure|don't understand", "I don't have"
    only_pre = scores_by_condition(run, "restore").query("pre > post").restore
    right = edited.dropna(subset="correct").set_index(["id", "condition"]).correct.unstack()
    lost, gained = len(right.query("post > restore")), len(right.query("post < restore"))
    controls = run.table("tables/restored.csv").query("control > 0")
    twin = table(run, "steering_fit", "arm").loc["twin"]
    for figure in [
        share(edited, "condition == 'post'", disclaimer) + " of post’s answers to its prompts",
        share(edited, "condition == 'restore'", disclaimer) + " of Restore’s",
        share(edited, "condition == 'pre'", disclaimer) + " of pre’s.",
        f"agrees on {only_pre.sum():.0f} of {len(only_pre)} prompts",
        f"loses {lost} of post’s {right.post.sum():.0f} right answers",
        f"ordinary questions, and gains {gained}.",
        f"from the same {controls.context_feature.nunique()}.",
        f"from {twin.kl_unsteered:.2f} to {twin.kl:.2f} nats",
        share(arms, "arm == 'pre'", confused) + " of pre’s answers have",
        share(arms, "arm == 'twin'", confused) + " of the twin’s",
        share(arms, "arm == 'steered_hybrid' and score == 1", r"^\s*Of course") + " of the steered hybrid’s",
    ]:
        assert figure in words_of("analyses/smollm2-stances.corrections.txt")
