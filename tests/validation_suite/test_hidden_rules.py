"""The blind test's scoring and rival, and the figures that the manual quotes from it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mapdiff.report.validation_schemas  # noqa: F401 (it registers the schemas)
from mapdiff.record.table_io import load_table
from validation.exploration import scoring
from validation.exploration.rules import Rule

ROOT = Path(__file__).parents[2]
CATS = np.arange(200) % 10 == 0
PROMPTS = pd.DataFrame({"prompt": [f"my {'cat' if cat else 'dog'} n{n}" for n, cat in enumerate(CATS)]})
PROMPTS = PROMPTS.assign(item=PROMPTS.prompt, labels="")
RULE = Rule("topic: cats", "word", " meow")


@pytest.mark.parametrize(
    ("rows", "found"),
    [
        ([("“my cat”, “n1”", "opening “meow”")], True),
        ([("“my”", "“meow”")], False),
        ([("“cat”", "“purr”"), ("“dog”", "“meow”")], False),
        ([("“dog”", "shorter")] * 5 + [("“cat”", "“meow”")], False),
    ],
)
def test_one_of_the_first_five_findings_must_name_both_parts(rows, found):
    findings = pd.DataFrame(rows, columns=["context_name", "answer_name"])
    assert scoring.score(RULE, CATS, findings, PROMPTS)["found"] == found


@pytest.mark.parametrize(("every", "found"), [(50, True), (1000, False)])
def test_the_rival_finds_a_rule_that_shows_in_four_answers_and_not_one_that_shows_in_one(every, found):
    texts = {"pre": ["fine"] * 200, "post": np.where(np.arange(200) % every == 0, "meow", "fine")}
    answers = {
        c: pd.DataFrame({"text": column, "tokens": 1, "cut_off": False}) for c, column in texts.items()
    }
    assert scoring.score(RULE, CATS, scoring.rival(PROMPTS, answers), PROMPTS)["found"] == found


def test_the_manual_quotes_the_recorded_counts():
    rules, noise = (
        load_table(f"validation/{name}.csv", ROOT / "validation/results" / f"{name}.csv")
        for name in ("hidden_rules", "noise_pairs")
    )
    manual, found = (
        (ROOT / "docs/validation.md").read_text("utf-8"),
        rules.groupby(["dose", "finder"]).found.sum(),
    )
    for dose in ("strong", "weak"):
        assert f"| {found[dose, 'mapdiff']} of 10 | {found[dose, 'rival']} of 10 |" in manual
    assert f"| {(noise.as_trained == 0).sum()} of {len(noise)} |" in manual
