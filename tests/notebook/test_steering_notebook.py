"""The manual's notebook, cell by cell, on a tiny pair with a hidden rule."""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from studies import mapdiff

from mapdiff import Refusal, open_run

NOTEBOOK = Path(__file__).parents[2] / "docs/examples/steer-a-feature.ipynb"


def test_the_notebook_steers_pre_into_the_hidden_rules_response(exploration, tmp_path, monkeypatch):
    # The command finds its exploration already made.
    monkeypatch.chdir(shutil.copytree(exploration[0].parent, tmp_path / "copy"))
    cells = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
    settings, *steps = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    exec(settings, names)
    names |= {"PRE": "pre", "POST": "post", "OPTIONS": "--prompts prompts.txt --max-tokens 6"}
    for step in steps:
        if step.startswith("!mapdiff "):
            mapdiff(*shlex.split(step.format_map(names))[1:])
        else:
            exec(step, names)
    shares = names["shares"]
    assert "zed" in names["finding"].sentence and names["lacking"] == "pre"
    assert shares.loc["feature", 5] > max(shares.loc["feature", 0], *shares.loc["control"]) + 0.5


def test_a_phrase_is_counted_as_the_exploration_counts_it(exploration):
    found = open_run(exploration[0])
    finding = pd.Series({"kind": "phrase", "words": "well you're", "opening": True})
    answers = ("Well, you're right.", "Oh well, you're right.", "Well you'reright")
    assert [found.has_phrase(finding, "Am I?", answer) for answer in answers] == [True, False, False]
    with pytest.raises(Refusal, match="no stored phrase"):
        found.has_phrase(finding.replace("phrase", "length"), "Am I?", "Well")
