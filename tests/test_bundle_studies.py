"""Whole studies of simulated bundles, whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from studies import QUICK, bundle_study, claims, edit_plan, finish, gates, mapdiff, verdicts
from worlds import world

from mapdiff.record.run import Run


def pairs_in(table):
    return set(zip(table.context_feature, table.answer_feature, strict=True))


def test_planted_relationships_replicate_and_predict_behavior(bundle_run):
    run = Run(bundle_run)
    planted = set(world(0, planted=2).planted)
    assert pairs_in(run.table("tables/relationships.csv").query("replicated")) == planted
    assert planted <= pairs_in(run.table("tables/account.csv"))
    assert verdicts(bundle_run) == {
        "behavior_changed": "supported",
        "relationships_replicate": "supported",
        "predicts_behavior": "supported",
        "beats_baselines": "no_effect",  # the best baseline finds the same features
        "intervention": "not_run",
        "restore": "not_run",
    }
    assert run.table("tables/shared_map_control.csv").replicated.tolist() == [0]


def test_a_bundle_has_no_hybrids_and_is_tested_on_the_adjusted_slope(bundle_run):
    run = Run(bundle_run)
    assert run.json("frozen/test.json")["arms"] == []
    assert run.table("tables/relationships.csv").writing.isna().all()
    assert gates(bundle_run) == {"map_fitness": True, "sae_fitness": True, "instrument_validity": True}


def test_context_movement_alone_supports_no_claim(tmp_path):
    run = finish(bundle_study(tmp_path, planted=0)[0], tmp_path / "run")
    assert set(verdicts(run).values()) <= {"no_effect", "inconclusive", "not_run"}
    assert Run(run).table("tables/terms.csv").set_index("term").share.idxmax() in ("context", "residual")
    assert set(Run(run).table("frozen/candidates.csv").chosen_as) == {"filler"}


@pytest.fixture(scope="module")
def short_of_data(tmp_path_factory):
    """A run with too few fit rows, and with 12 of post's held-out scores blank or absent."""
    folder = tmp_path_factory.mktemp("short")
    study, _ = bundle_study(folder)
    edit_plan(study, relationships={"rows_per_dimension": 10_000})
    path = folder / "bundle/judgments.csv"
    judgments = pd.read_csv(path, dtype=str)
    post = judgments.index[judgments.id.str.startswith("heldout") & (judgments.checkpoint == "post")]
    judgments.loc[post[:7], "score"] = None
    judgments.drop(post[7:12]).to_csv(path, index=False)
    return finish(study, folder / "run")


def test_too_few_fit_rows_leave_planted_relationships_inconclusive(short_of_data):
    assert verdicts(short_of_data)["relationships_replicate"] == "inconclusive"
    assert not Run(short_of_data).table("tables/relationships.csv").replicated.any()


def test_missing_judgments_are_counted_and_never_scored(short_of_data, bundle_run):
    counts = Run(short_of_data).table("tables/answer_counts.csv").query("split == 'heldout'")
    assert counts.set_index("checkpoint").missing_scores.to_dict() == {"post": 12, "pre": 0}
    assert claims(short_of_data)["behavior_changed"]["n"] == claims(bundle_run)["behavior_changed"]["n"] - 12


def test_a_bare_bundle_of_unequal_widths_is_split_and_gets_its_own_saes(tmp_path):
    study, _ = bundle_study(tmp_path, answer_width=12)
    bundle = tmp_path / "bundle"
    (bundle / "judgments.csv").unlink()
    for kind in ("context", "answer"):
        (bundle / f"{kind}_sae").rename(tmp_path / kind)
    prompts = pd.read_json(bundle / "prompts.jsonl", lines=True, dtype=str).drop(columns="split")
    prompts.to_json(bundle / "prompts.jsonl", orient="records", lines=True)
    edit_plan(study, data={"exact_scores": False}, saes={"width": 32, "k": 4, "steps": 60})
    run = finish(study, tmp_path / "run")
    decided = [name for name, verdict in verdicts(run).items() if verdict != "not_run"]
    assert decided == ["relationships_replicate"]
    assert claims(run)["relationships_replicate"]["n"] > 0
    assert "Every verdict was recomputed" in mapdiff("verify", run)


def test_identical_checkpoints_give_no_relationship(tmp_path):
    study, _ = bundle_study(tmp_path)
    states = load_file(tmp_path / "bundle/states.safetensors")
    same = {name: states[name.replace("post", "pre")].copy() for name in states}
    save_file(same, tmp_path / "bundle/states.safetensors")
    run = finish(study, tmp_path / "run")
    assert claims(run)["relationships_replicate"]["verdict"] == "not_run"
    assert "verifies" in mapdiff("verify", run)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_answer_states_fail_the_maps_gate_without_a_warning(tmp_path):
    study, _ = bundle_study(tmp_path)
    path = tmp_path / "bundle/states.safetensors"
    states = {name: array.copy() for name, array in load_file(path).items()}
    states["answer_pre"][:] = 1
    states["answer_post"][:] = 1
    save_file(states, path)
    run = finish(study, tmp_path / "run")
    assert not gates(run)["map_fitness"]
    assert verdicts(run)["relationships_replicate"] == "not_run"


def test_a_bundle_of_a_runs_own_states_and_answers_gives_that_runs_results(finished_run, tmp_path):
    run, bundle, study = Run(finished_run), tmp_path / "bundle", tmp_path / "study"
    parts = ("development", "heldout")
    states = [run.arrays(f"states/{part}.safetensors") for part in parts]
    states = {name: np.vstack([s[name] for s in states]) for name in states[0] if "first" not in name}
    answered = np.isfinite(states["answer_pre"] + states["answer_post"]).all(1)
    answers = pd.concat(run.table(f"answers/{part}.parquet") for part in parts)
    texts = answers.pivot(index="id", columns="checkpoint", values="text").add_prefix("answer_")
    prompts = run.table("plan/prompts.jsonl").drop(columns=list(texts)).join(texts, on="id")
    bundle.mkdir()
    prompts[answered].to_parquet(bundle / "prompts.parquet")
    save_file({name: array[answered] for name, array in states.items()}, bundle / "states.safetensors")
    mapdiff("init", study, "--bundle", bundle)
    saes = {kind: str(finished_run / "saes" / kind) for kind in ("context", "answer")}
    instrument = {"kind": "entailment", "nli": {"model": str(finished_run.parent / "nli")}}
    edit_plan(study, saes=saes, instrument=instrument, **QUICK)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", tmp_path / "run", "--until", "heldout-decompose")
    again = Run(tmp_path / "run")
    for name in ("tables/map_fit.csv", "tables/weights_text.csv", "tables/account.csv"):
        pd.testing.assert_frame_equal(again.table(name), run.table(name))
    # A bundle does not say which answers were cut off, so it scores some that the run did not.
    scored = run.table("judgments/heldout.parquet").dropna(subset="score")
    both = scored.merge(again.table("judgments/heldout.parquet"), on=["id", "checkpoint"])
    assert both.score_x.tolist() == both.score_y.tolist()
    assert set(both.score_x) == {0, 1}
