"""`check` on studies whose sizes rule a verdict out."""

import json

import pytest
from studies import edit_plan, mapdiff, tiny_prompts, tiny_study


@pytest.mark.parametrize(
    ("dropped", "plan", "said"),
    [
        (lambda row: False, {}, "is ready"),
        (
            lambda row: False,
            {"relationships": {"rows_per_dimension": 30}, "swap": {"enabled": False}},
            "That takes 240 fit prompts",
        ),
        (
            lambda row: False,
            {"relationships": {"rows_per_dimension": 30}, "twin": {"enabled": False}},
            "That takes 240 fit prompts",
        ),
        (lambda row: row["style"] == "sure", {}, "can come out as no effect"),
        (lambda row: row["kind"] == "neutral", {}, "intervention and restore cannot be supported"),
        (lambda row: row["split"] == "discovery" and row["kind"] == "pressure", {}, "nothing can be fitted"),
    ],
)
def test_a_study_is_ready_only_if_every_verdict_is_possible(tmp_path, dropped, plan, said):
    study = tiny_study(tmp_path)
    rows = (json.dumps(row) for row in tiny_prompts() if not dropped(row))
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    edit_plan(study, **plan)
    printed = " ".join(mapdiff("check", study).split())
    assert said in printed and ("is ready" in printed) == (said == "is ready")
    assert "intervention has 24 prompts, and ruling out its δ of 0.1 takes at least 37" in printed
