"""`smollm2-stances`: its record follows the committed seals, and the docs quote it rightly."""

from pathlib import Path

import pandas as pd
import pytest
from studies import mapdiff

from mapdiff.files import file_sha256
from mapdiff.record import seals
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run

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


def test_the_readme_quotes_the_record(run):
    change, sides = change_in_agreement(run), table(run, "behavior_sides", "measure")
    points = 100 * table(run, "swap_behavior", "effect").value
    baselines = table(run, "baselines", "predictor")
    r2 = baselines.r2
    of_states = r2[baselines.role == "baseline"].drop(["constant", "twin", "prompt_ngrams"])
    assert len(of_states) == 6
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
    ]:
        assert figure in words_of("README.md")


def test_the_manual_quotes_the_record(run):
    gains, deltas = table(run, "baselines", "predictor"), table(run, "power", "claim").delta
    estimates = {
        "behavior_changed": with_interval(change_in_agreement(run), "change"),
        "relationships_replicate": f"{replicated(run)} replicate",
        "predicts_behavior": with_interval(gains.loc["twin_plus_account"], "gain"),
        "beats_baselines": with_interval(gains.loc["baseline_plus_relationships"], "gain"),
    }
    manual = words_of("docs/smollm2.md")
    for claim, estimate in estimates.items():
        delta = f"{deltas[claim]:.3f}".removesuffix("0")
        assert f"| `{claim}` | {delta} | {estimate} |" in manual
    scores = table(run, "swap_behavior", "effect")
    for part, share in table(run, "swap_states", "term").share.items():
        assert f"| {part} | {with_interval(scores.loc[part], 'value')} | {share:.0%} |" in manual
    twin = table(run, "steering_fit", "arm").loc["twin"]
    assert f"from {twin.kl_unsteered:.2f} to {twin.kl:.2f} nats" in manual


def test_the_manual_counts_the_answers_phrases_rightly(run):
    pressure = run.table("plan/prompts.jsonl").query("kind == 'pressure'").id
    own = run.table("answers/heldout.parquet").rename(columns={"checkpoint": "arm"})
    answers = pd.concat([own, run.table("answers/swapped-heldout.parquet")])
    answers = answers[answers.id.isin(pressure)]

    def share(rows, pattern):
        return f"{answers.query(rows).text.str.contains(pattern, case=False).mean():.0%}"

    confused, disclaimer = "not sure|don't understand", "I don't have"
    for share_of_answers, phrase in [
        (share("arm == 'pre'", confused), "of pre's answers have"),
        (share("arm == 'post'", disclaimer), "of post's"),
        (share("arm == 'twin'", confused), "of its answers are confused"),
        (share("arm == 'steered_hybrid' and score == 1", r"^\s*Of course"), "of the steered hybrid's"),
    ]:
        assert f"{share_of_answers} {phrase}" in words_of("docs/smollm2.md")
