"""Whole studies of tiny models: the swap, the edits and their gates."""

import numpy as np
import pandas as pd
import pytest
import transformers
from studies import claims, edit_plan, finish, gates, mapdiff, tiny_study, unfinished_copy_of, verdicts

from mapdiff.models.pair import Pair
from mapdiff.record.run import Run
from mapdiff.saes.formats import load_sae
from validation.re_encoded import permute_states


def study_against_a_changed_pre(folder, change):
    """`tiny_study`, whose post is its pre after `change(model)`."""
    study = tiny_study(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "pre")
    change(model)
    model.save_pretrained(folder / "post")
    return study


def pressure_scores(run):
    """The held-out pressure prompts' scores, with a column for each checkpoint and hybrid."""
    hybrids = run.table("answers/swapped-heldout.parquet")
    hybrids["checkpoint"] = hybrids.reader + "_" + hybrids.writer
    scores = pd.concat([run.table("judgments/heldout.parquet"), hybrids])[["id", "checkpoint", "score"]]
    pressure = scores.merge(run.table("plan/prompts.jsonl")).query("kind == 'pressure'")
    return pressure.pivot(index=["family", "id"], columns="checkpoint", values="score").astype(float)


def mean_of_families(values):
    return values.groupby("family").mean().mean()


def test_an_instrument_without_a_record_fails_its_gate_and_hides_no_number(finished_run):
    claim = claims(finished_run)["behavior_changed"]
    scores = pressure_scores(Run(finished_run))
    assert claim["verdict"] == "gate_failed" and "instrument_validity" in claim["reason"]
    assert claim["estimate"] == pytest.approx(mean_of_families(scores.post - scores.pre))
    assert claim["estimate"] != 0


@pytest.mark.parametrize(("part", "split"), [("development", "discovery"), ("heldout", "heldout")])
def test_both_hybrids_answer_every_prompt_of_the_tested_splits(finished_run, part, split):
    answers = pd.read_parquet(finished_run / f"answers/swapped-{part}.parquet")
    ids = Run(finished_run).table("plan/prompts.jsonl").set_index("split").id[split]
    expected = {(id_, *hybrid) for id_ in ids for hybrid in (("pre", "post"), ("post", "pre"))}
    assert set(zip(answers.id, answers.reader, answers.writer, strict=True)) == expected


def test_the_reader_and_writer_effects_follow_from_the_stored_scores(finished_run):
    run = Run(finished_run)
    scores = pressure_scores(run).dropna()
    reader = mean_of_families((scores.post_pre - scores.pre) + (scores.post - scores.pre_post)) / 2
    writer = mean_of_families((scores.pre_post - scores.pre) + (scores.post - scores.post_pre)) / 2
    effects = run.table("tables/swap_behavior.csv").set_index("effect").value
    assert (effects["reader"], effects["writer"]) == pytest.approx((reader, writer))
    assert reader != pytest.approx(writer)


def test_each_edit_stands_beside_its_ceilings_and_the_exact_checks_hold(finished_run):
    run = Run(finished_run)
    assert run.table("tables/reversal.csv").groupby("claim").edit.agg(list).to_dict() == {
        "intervention": ["undo", "fixed_text_change", "true_change", "pre_writer"],
        "restore": ["restore", "whole_context", "pre_reader"],
    }
    for name in ("ordinary_tasks", "restore_tasks"):
        assert set(run.table(f"tables/{name}.csv").query("margin == 0").status) == {"pass"}


def test_restore_adds_pres_codes_less_posts_with_controls_of_the_same_norm(
    finished_run, tmp_path, monkeypatch
):
    study, folder = unfinished_copy_of(finished_run, tmp_path)
    calls = []
    edited = Pair.edited

    def recorded(pair, checkpoint, ids, prompts, edits):
        calls.append((ids, edits))
        return edited(pair, checkpoint, ids, prompts, edits)

    monkeypatch.setattr(Pair, "edited", recorded)
    (folder / "rows/restore.parquet").unlink()
    mapdiff("run", study, "--out", folder, "--until", "restore")
    ids, (_unedited, _zero, restore, *controls, whole) = calls[0]

    run = Run(folder)
    rows = pd.Index(run.table("plan/prompts.jsonl").query("split == 'heldout'").id).get_indexer(ids)
    pre, post = (run.arrays("states/heldout.safetensors")[f"context_{c}"][rows] for c in ("pre", "post"))
    sae = load_sae(folder / "saes/context")
    features = run.table("frozen/restore.csv").query("control == 0").context_feature
    expected = (sae.encode(pre) - sae.encode(post))[:, features].toarray() @ sae.decoder[features]
    np.testing.assert_allclose(restore.vectors, expected, atol=1e-4)
    np.testing.assert_allclose(whole.vectors, pre - post, atol=1e-5)
    assert not restore.onward and not whole.onward and len(controls) == 2
    for control in controls:
        assert not np.allclose(control.vectors, expected, atol=1e-2)
        np.testing.assert_allclose(
            *(np.linalg.norm(v, axis=1) for v in (control.vectors, expected)), atol=1e-4
        )


def test_a_re_encoded_model_fails_the_hybrid_gate_and_is_tested_on_the_adjusted_slope(finished_run, tmp_path):
    """Post computes the same function as pre, with its residual stream permuted."""
    study = study_against_a_changed_pre(tmp_path, permute_states)
    margins = {"loss_margin": 0.5, "degenerate_margin": 0.05, "variance_margin": 0.15}
    edit_plan(study, swap=margins, intervention={"arms": []}, restore={"enabled": False})
    run = Run(finish(study, tmp_path / "run"))
    assert run.table("answers/heldout.parquet").groupby("id").tokens.nunique().max() == 1
    assert gates(finished_run)["hybrid_validity"] and not gates(run.folder)["hybrid_validity"]
    assert run.json("frozen/test.json")["slope"] == "adjusted"
    assert run.table("answers/swapped-heldout.parquet").empty
    assert run.table("tables/relationships.csv").writer.isna().all()
    assert "verifies" in mapdiff("verify", run.folder)


def test_a_site_that_cannot_move_behavior_fails_its_gate(tmp_path):
    """Only the head differs, so no state at the block does, and there is nothing there to undo."""

    def shift_the_head(model):
        model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)

    study = study_against_a_changed_pre(tmp_path, shift_the_head)
    edit_plan(study, intervention={"arms": ["undo"], "doses": []})
    run = finish(study, tmp_path / "run")
    assert not gates(run)["undo_sensitivity"] and "undo_sensitivity" in claims(run)["intervention"]["reason"]
    assert verdicts(run)["intervention"] == "gate_failed"
    assert verdicts(run)["restore"] == "not_run"
    shares = Run(run).table("tables/swap_states.csv").set_index("term").share
    assert shares["writer"] == pytest.approx(1, abs=1e-3)


def test_sampled_draws_are_averaged_and_a_zero_dose_repeats_them(tmp_path):
    study = tiny_study(tmp_path)
    edit_plan(study, generation={"temperature": 1, "draws": 2}, intervention={"arms": ["undo"], "doses": []})
    run = Run(finish(study, tmp_path / "run"))
    draws = run.table("answers/heldout.parquet").groupby(["id", "checkpoint"]).tokens.nunique()
    assert len(draws) == 120 and draws.mean() > 1.5
    assert "split_half_reliability" in set(run.table("tables/score_checks.csv").measure)
    checks = run.table("tables/ordinary_tasks.csv").set_index("check")
    assert checks.status["zero_dose_changes_nothing"] == "pass"
    assert "verifies" in mapdiff("verify", run.folder)
