"""A null control must not pass because a gate failed."""

from studies import bundle_study, claims, edit_plan, finish

from mapdiff.store.run import Run
from validation.planted import none_supported


def test_a_claim_that_only_a_gate_stops_counts_against_the_null_control(tmp_path):
    study, _ = bundle_study(tmp_path)
    edit_plan(study, data={"exact_scores": False})
    run = finish(study, tmp_path / "run")
    assert claims(run)["predicts_behavior"]["verdict"] == "gate_failed"
    row = none_supported(Run(run))
    assert row["status"] == "missed" and "predicts_behavior" in row["result"]
