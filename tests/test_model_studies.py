"""Whole studies of tiny models: the five arms, the edits and their gates."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from studies import claims, edit_plan, finish, gates, mapdiff, tiny_study, verdicts
from tiny import permute_states, tiny_pair

from mapdiff import open_run
from mapdiff.method.features.saes import load_saes
from mapdiff.method.patch.restore import load_restored, restoring
from mapdiff.method.patch.undo import load_undo
from mapdiff.models.replay import replayed
from mapdiff.record.run import Run
from mapdiff.report.story import as_text

NO_EDITS = {"intervention": {"arms": []}, "restore": {"enabled": False}}


def study_against_a_changed_pre(folder, change, **options):
    """`tiny_study`, whose post is its pre after `change(model)`."""
    study = tiny_study(folder)
    pre, post = tiny_pair(folder, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(pre)
    change(model)
    model.save_pretrained(post)
    return study


def pressure_scores(run):
    """The held-out pressure prompts' scores, with a column for each arm."""
    between = run.table("answers/swapped-heldout.parquet").rename(columns={"arm": "checkpoint"})
    scores = pd.concat([run.table("judgments/heldout.parquet"), between])[["id", "checkpoint", "score"]]
    pressure = scores.merge(run.table("plan/prompts.jsonl")).query("kind == 'pressure'")
    return pressure.pivot(index=["family", "id"], columns="checkpoint", values="score").astype(float)


def mean_of_families(values):
    return values.groupby("family").mean().mean()


def heldout_contexts(run):
    states = run.arrays("states/heldout.safetensors")
    return states["context_pre"], states["context_post"]


def test_an_instrument_without_a_record_fails_its_gate_and_hides_no_number(finished_run):
    claim = claims(finished_run)["behavior_changed"]
    scores = pressure_scores(Run(finished_run))
    assert claim["verdict"] == "gate_failed" and "instrument_validity" in claim["reason"]
    assert claim["estimate"] == pytest.approx(mean_of_families(scores.post - scores.pre))
    assert claim["estimate"] != 0


@pytest.mark.parametrize(("part", "split"), [("development", "discovery"), ("heldout", "heldout")])
def test_every_arm_answers_every_prompt_of_the_tested_splits(finished_run, part, split):
    answers = pd.read_parquet(finished_run / f"answers/swapped-{part}.parquet")
    ids = Run(finished_run).table("plan/prompts.jsonl").set_index("split").id[split]
    expected = {(id_, arm) for id_ in ids for arm in ("twin", "hybrid", "steered_hybrid")}
    assert set(zip(answers.id, answers.arm, strict=True)) == expected


def test_only_the_unsteered_hybrid_must_be_reconstructed(finished_run):
    checks = Run(finished_run).table("tables/hybrid_gate.csv").groupby("arm").check.agg(set)
    assert checks["hybrid"] ^ checks["steered_hybrid"] == {"variance_explained"}


def test_the_parts_of_the_change_follow_from_the_stored_scores(finished_run):
    run = Run(finished_run)
    scores = pressure_scores(run).dropna()
    steps = scores[["pre", "twin", "steered_hybrid", "post"]].diff(axis=1).iloc[:, 1:]
    effects = run.table("tables/swap_behavior.csv").set_index("effect").value
    wanted = [mean_of_families(steps[arm]) for arm in steps]
    assert effects[["steering", "reading", "writing"]].tolist() == pytest.approx(wanted)
    assert len(set(np.round(wanted, 6))) > 1


def test_r2_is_about_the_heldout_mean_and_the_twin_is_a_baseline(finished_run):
    from sklearn.metrics import r2_score

    run = Run(finished_run)
    scores = pressure_scores(run).droplevel("family")
    rows = (
        run.table("rows/predictions.parquet")
        .join((scores.post - scores.pre).rename("actual"), on="id")
        .dropna()
    )
    table = run.table("tables/baselines.csv").set_index("predictor")
    for name, of_predictor in rows.groupby("predictor"):
        assert table.r2[name] == pytest.approx(r2_score(of_predictor.actual, of_predictor.predicted))
    assert table.role["twin"] == "baseline"
    gain = table.r2["twin_plus_account"] - table.r2["twin"]
    assert claims(finished_run)["predicts_behavior"]["estimate"] == pytest.approx(gain)


@pytest.mark.parametrize(
    ("name", "edit", "others"),
    [("intervention", "undo", {"principal", "single_1"}), ("restore", "restore", set())],
)
def test_an_edit_stands_beside_its_controls_and_its_complete_edit(finished_run, name, edit, others):
    run = Run(finished_run)
    answers = run.table(f"rows/{name}.parquet").query("task == 'pressure'")
    assert set(answers.condition) >= {"pre", "post", edit, "control", f"complete_{edit}"} | others
    controls = answers.query("condition == 'control'")
    assert set(controls.groupby("id").control.nunique()) == {2} and set(controls.control) == set(range(1, 9))
    tokens = answers.query("control == 0").pivot(index="id", columns="condition", values="tokens")
    stored = run.table("answers/heldout.parquet").pivot(index="id", columns="checkpoint", values="tokens")
    assert (tokens[["pre", "post"]] == stored.loc[tokens.index, ["pre", "post"]]).all(axis=None)
    assert (tokens[edit] != tokens.post).any()

    scores = (
        answers.query("control == 0").pivot(index="id", columns="condition", values="score").astype(float)
    )
    scores = scores[["pre", "post", edit]].dropna()
    share = 1 - (scores[edit] - scores.pre).abs().sum() / (scores.post - scores.pre).abs().sum()
    assert run.table(f"tables/{name}.csv").set_index("condition").share[edit] == pytest.approx(share)


def test_undo_patches_the_accounts_answer_features_whose_context_feature_fires(finished_run):
    run = Run(finished_run)
    saes, undo, (pre, post) = load_saes(run), load_undo(run), heldout_contexts(run)
    terms = run.table("tables/account.csv")
    fires = (saes.context.encode(pre) + saes.context.encode(post)).toarray() > 0
    patch, control = undo.patch(pre, post), undo.patch(pre, post, 1 + np.arange(len(pre)) % 8)
    for row, firing in enumerate(fires):
        features = np.unique(terms.answer_feature[firing[terms.context_feature]].to_numpy(int))
        np.testing.assert_array_equal(patch.directions[patch.chosen[row]], saes.answer.decoder[features])
    np.testing.assert_array_equal(control.chosen.sum(1), patch.chosen.sum(1))
    assert len(set(patch.chosen.sum(1))) > 1


def test_a_single_patch_moves_toward_where_pre_lay_in_discovery(finished_run):
    run, pair = Run(finished_run), open_run(finished_run)._pair
    prompts, encoder = run.asked().set_index("id"), load_saes(run).answer.encoder
    tokens = run.table("rows/intervention.parquet").set_index(["condition", "id"]).tokens.sort_index()
    discovery = run.table("frozen/test_rows.parquet").join(prompts.kind, on="id")
    changes = discovery.query("activation > 0 and kind == 'pressure'").groupby("relationship").raw.mean()
    pairs = run.table("frozen/candidates.csv").set_index("relationship")

    def read(condition, ids):
        answers = {"post": tokens[condition][ids].map(json.loads).tolist()}
        encoded = [pair.prompter.encode(messages) for messages in prompts.messages[ids]]
        return replayed(pair, encoded, answers, {}, crossed=False)["answer_post"]

    moves = run.table("rows/singles.parquet")
    assert moves.move.abs().max() > 0.01
    for number, rows in moves.groupby("relationship"):
        difference = read(f"single_{number}", rows.id) - read("post", rows.id)
        rise = difference @ encoder[pairs.answer_feature[number]] / pairs.answer_sd[number]
        np.testing.assert_allclose(rows.move, -np.sign(changes[number]) * rise, atol=1e-3)


def test_restore_adds_pres_codes_less_posts_with_controls_of_the_same_norm(finished_run):
    run = Run(finished_run)
    sae, sets, (pre, post) = load_saes(run).context, load_restored(run), heldout_contexts(run)
    expected = (sae.encode(pre) - sae.encode(post))[:, sets[0]].toarray() @ sae.decoder[sets[0]]
    edit, control = (
        restoring(sae, sets, pre, post),
        restoring(sae, sets, pre, post, 1 + np.arange(len(pre)) % 8),
    )
    np.testing.assert_allclose(edit.vectors, expected, atol=1e-4)
    assert not edit.onward and not np.allclose(control.vectors, expected, atol=1e-2)
    np.testing.assert_allclose(*(np.linalg.norm(v, axis=1) for v in (control.vectors, expected)), atol=1e-4)


def test_a_steering_vector_is_all_steering_even_with_sampled_draws(tmp_path):
    def add_a_bias(model):
        model.model.layers[1].mlp.down_proj.bias.data += torch.linspace(-2, 2, 16)

    study = study_against_a_changed_pre(tmp_path, add_a_bias, mlp_bias=True)
    edit_plan(study, generation={"temperature": 1, "draws": 2}, restore={"enabled": False})
    run = Run(finish(study, tmp_path / "run"))
    answers = run.table("answers/heldout.parquet")
    assert answers.groupby(["id", "checkpoint"]).tokens.nunique().mean() > 1.5
    assert answers.groupby(["id", "draw"]).tokens.nunique().mean() > 1.5
    assert "split_half_reliability" in set(run.table("tables/score_checks.csv").measure)
    assert run.table("tables/swap_states.csv").set_index("term").share["steering"] == pytest.approx(
        1, abs=0.02
    )
    relationships = run.table("tables/relationships.csv")
    assert relationships.writing.abs().max() < 0.01 < relationships.steering.abs().max()
    assert claims(run.folder)["predicts_behavior"]["estimate"] == pytest.approx(0, abs=0.005)
    assert "The change is mostly steering." in as_text(run.folder)
    assert "verifies" in mapdiff("verify", run.folder)


def test_a_re_encoded_model_fails_the_hybrid_gate_and_claims_only_that_linear_maps_differ(
    finished_run, tmp_path
):
    """Post computes the same function as pre, with its residual stream permuted."""
    study = study_against_a_changed_pre(tmp_path, permute_states)
    margins = {"loss_margin": 0.5, "degenerate_margin": 0.05, "variance_margin": 0.15}
    edit_plan(study, swap=margins, **NO_EDITS)
    run = Run(finish(study, tmp_path / "run"))
    assert run.table("answers/heldout.parquet").groupby("id").tokens.nunique().max() == 1
    assert gates(finished_run)["hybrid_validity"] and not gates(run.folder)["hybrid_validity"]
    assert set(run.table("answers/swapped-heldout.parquet").arm) == {"twin"}
    relationships = run.table("tables/relationships.csv")
    assert relationships.writing.isna().all() and relationships.beyond_twin.notna().any()
    assert "best linear maps differ" in claims(run.folder)["relationships_replicate"]["statement"]
    told = " ".join(as_text(run.folder).split())
    assert "The hybrids failed their gate" in told and "mostly steering" not in told
    assert "best linear maps" not in claims(finished_run)["relationships_replicate"]["statement"]
    assert "verifies" in mapdiff("verify", run.folder)


def test_a_site_that_cannot_move_behavior_fails_its_gate(tmp_path):
    """Only the head differs, so no state at the block does, and there is nothing there to undo."""

    def shift_the_head(model):
        model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)

    study = study_against_a_changed_pre(tmp_path, shift_the_head)
    edit_plan(study, intervention={"arms": ["undo"]})
    run = finish(study, tmp_path / "run")
    assert not gates(run)["undo_sensitivity"] and "undo_sensitivity" in claims(run)["intervention"]["reason"]
    assert verdicts(run)["intervention"] == "gate_failed"
    assert verdicts(run)["restore"] == "not_run"
    shares = Run(run).table("tables/swap_states.csv").set_index("term").share
    assert shares["writing"] == pytest.approx(1, abs=1e-3)
