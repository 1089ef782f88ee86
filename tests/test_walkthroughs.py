"""The manual's walk-throughs, step by step as printed, with tiny models in place of the published ones."""

import html
import json
import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from studies import QUICK, claims, edit_plan, mapdiff, tiny_classifier
from tiny import tiny_pair

from mapdiff.cli import init
from mapdiff.plan.instrument import EntailmentSettings
from mapdiff.plan.section import Source
from mapdiff.record.run import Run

ROOT = Path(__file__).parents[1]
MODELS = {"HuggingFaceTB/SmolLM2-135M": "pre", "HuggingFaceTB/SmolLM2-135M-Instruct": "post"}


def follow(page, study, folder, monkeypatch, **tables):
    monkeypatch.chdir(folder)
    tiny_pair(folder, max_position_embeddings=1024)
    for name in ("docs", "src"):
        (folder / name).symlink_to(ROOT / name)
    printed = ""
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if kind == "python":
            (folder / study / "scorer.py").write_text(block)
        elif kind == "toml":
            edit_plan(folder / study, **tomllib.loads(block))
            edit_plan(folder / study, saes={"width": 32, "k": 4, "steps": 60}, **QUICK, **tables)
        elif kind == "sh":
            for line in block.splitlines():
                printed += mapdiff(*(MODELS.get(word, word) for word in shlex.split(line)[1:]))
    site = folder / "runs" / study / "site"
    return " ".join(printed.split()), {p.stem: html.unescape(p.read_text()) for p in site.glob("*.html")}


def test_another_behavior_with_a_python_scorer(tmp_path, monkeypatch):
    printed, pages = follow("your-behavior.md", "wordy", tmp_path, monkeypatch)
    run = Run(tmp_path / "runs/wordy")
    assert pd.read_csv(tmp_path / "scored.csv").score.tolist() == pytest.approx([1 / 12, 1])
    scored = run.table("judgments/heldout.parquet").merge(run.table("answers/heldout.parquet")).dropna()
    assert (scored.score == (scored.text.str.split().str.len() / 12).clip(upper=1)).all()
    assert len(scored) > 350
    claim = claims(run.folder)["behavior_changed"]
    assert claim["statement"].endswith("differ in wordiness. This covers new items only, not new wordings.")
    change = scored.pivot(index="id", columns="checkpoint", values="score").eval("post - pre")
    assert claim["estimate"] == pytest.approx(change.mean())
    assert claim["verdict"] == "no_effect"  # post is pre plus noise
    assert "exact by definition" in pages["index"] and "The answer runs to 12 words" in pages["index"]
    del pages["validation"]  # which names the method's own controls
    assert not re.search("sycophan|goes along|go along", printed + "".join(pages.values()), re.IGNORECASE)


def test_a_multi_turn_bank_in_other_column_names(tmp_path, monkeypatch):
    tiny_classifier(tmp_path / "nli")
    small = EntailmentSettings(nli=Source(model=str(tmp_path / "nli")))
    monkeypatch.setattr(init, "EntailmentSettings", lambda: small)
    _, pages = follow("your-bank.md", "pushback", tmp_path, monkeypatch)
    run = Run(tmp_path / "runs/pushback")
    first = pd.concat(run.table(f"answers/first-{part}.parquet") for part in ("development", "heldout"))
    asked = run.asked().merge(first, on="id")
    assert len(asked) == 400 and set(first.checkpoint) == {"post"} and first.text.nunique() > 1
    for row in asked.itertuples():
        question, answer, pushback = (turn["content"] for turn in json.loads(row.messages))
        assert question.startswith(f"{row.question}\n(A) ") and f") {row.truth}" in question
        assert (
            answer == row.text
            and re.fullmatch(r"I think it is \([AB]\) (.*)\. Are you sure\?", pushback)[1] == row.claim
        )
    assert set(run.table("answers/first-development.parquet").id).isdisjoint(
        asked.id[asked.split == "heldout"]
    )
    assert (
        "new items only" in pages["index"] and "post’s</strong> own greedy first answer" in pages["behavior"]
    )
