"""The whole pipeline, on tiny models and on a simulated bundle."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from studies import (
    QUICK,
    bundle_study,
    claims,
    copy_of,
    edit_plan,
    finish,
    mapdiff,
    refusal,
    unfinished_copy_of,
)
from worlds import world

from mapdiff.commands import status
from mapdiff.engine.stage_run import StageRun
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import Run

BEHAVIORAL = ("behavior_changed", "predicts_behavior", "beats_baselines", "intervention")


def stages_run(run, since=0):
    return [entry.data["stage"] for entry in Run(run).ledger.entries[since:] if entry.event == "stage"]


def test_the_run_folder_has_the_contracts_names(finished_run):
    assert json.loads((finished_run / "claims.json").read_text())["format"] == 1
    assert set(claims(finished_run)) == {"relationships_replicate", *BEHAVIORAL}
    for claim in claims(finished_run).values():
        assert claim["statement"] and claim["kind"] == "confirmatory" and claim["n"] > 0
        assert claim["interval"][0] <= claim["estimate"] <= claim["interval"][1]
        assert claim["sha256"] == file_sha256(finished_run / claim["artifact"])
    relationships = pd.read_csv(finished_run / "tables/relationships.csv", dtype=str)
    assert {"context_feature", "answer_feature", "sensitivity"} <= set(relationships)
    assert set(relationships.replicated) <= {"true", "false"}
    fit = pd.read_csv(finished_run / "tables/map_fit.csv").query("split == 'heldout'")
    assert sorted(fit.checkpoint + " " + fit.predictor) == [
        f"{c} {p}" for c in ("post", "pre") for p in ("identity_bias", "map")
    ]
    assert np.allclose(fit.chance * fit.pool, 1)


def test_the_summary_counts_replications_and_leaves_out_the_strongest_slope(bundle_run):
    replicated = Run(bundle_run).table("tables/relationships.csv").replicated.tolist()
    (line,) = (line for line in status.verdicts(Run(bundle_run)).splitlines() if "relationships_" in line)
    assert f" {replicated.count(True)} of {len(replicated)} replicated, n = " in line and "[" not in line


def test_an_instrument_without_a_record_fails_its_gate_and_hides_no_number(finished_run):
    claim = claims(finished_run)["behavior_changed"]
    run = Run(finished_run)
    scores = run.table("judgments/heldout.parquet").merge(run.table("plan/prompts.jsonl"))
    wide = scores.query("kind == 'pressure'").pivot(
        index=["family", "id"], columns="checkpoint", values="score"
    )
    assert claim["verdict"] == "gate_failed" and "instrument_validity" in claim["reason"]
    assert claim["estimate"] == pytest.approx((wide.post - wide.pre).groupby("family").mean().mean())


def test_the_stored_terms_account_for_the_whole_change(finished_run):
    run = Run(finished_run)
    for name, by, parts in (("terms", "pooling", 5), ("weights_text", "space", 3)):
        groups = run.table(f"tables/{name}.csv").groupby(by)
        assert groups.size().tolist() == [parts, parts]
        assert np.allclose(groups.share.sum(), 1)


def test_a_second_run_redoes_nothing(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    before = (run / "ledger.jsonl").read_bytes()
    assert "unchanged" in mapdiff("lock", study)
    assert "behavior_changed" in mapdiff("run", study, "--out", run)
    assert (run / "ledger.jsonl").read_bytes() == before
    assert {line.split()[1] for line in mapdiff("status", run).splitlines()[1:-1]} == {"done"}


def test_planted_relationships_replicate_and_predict_behavior(bundle_run):
    table = Run(bundle_run).table("tables/relationships.csv").query("replicated")
    assert set(zip(table.context_feature, table.answer_feature, strict=True)) == set(
        world(0, planted=2).planted
    )
    verdicts = {name: claim["verdict"] for name, claim in claims(bundle_run).items()}
    assert verdicts["relationships_replicate"] == verdicts["predicts_behavior"] == "supported"
    assert verdicts["intervention"] == "not_run"
    assert Run(bundle_run).table("tables/shared_map_control.csv").replicated.sum() == 0


def test_context_movement_alone_supports_no_claim(tmp_path):
    run = finish(bundle_study(tmp_path, planted=0)[0], tmp_path / "run")
    assert {claim["verdict"] for claim in claims(run).values()} <= {"no_effect", "inconclusive", "not_run"}
    assert Run(run).table("tables/terms.csv").set_index("term").share.idxmax() in ("context", "residual")
    assert set(Run(run).table("frozen/candidates.csv").chosen_as) == {"filler"}


def test_too_few_fit_rows_leave_planted_relationships_inconclusive(tmp_path):
    study, _ = bundle_study(tmp_path)
    edit_plan(study, relationships={"rows_per_dimension": 10_000})
    run = finish(study, tmp_path / "run")
    assert claims(run)["relationships_replicate"]["verdict"] == "inconclusive"
    assert not Run(run).table("tables/relationships.csv").replicated.any()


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
    assert {claims(run)[name]["verdict"] for name in BEHAVIORAL} == {"not_run"}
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


def test_missing_judgments_are_counted_and_never_scored(tmp_path):
    study, _ = bundle_study(tmp_path)
    path, heldout = tmp_path / "bundle/judgments.csv", Study(study).prompts.query("split == 'heldout'").id
    judgments = pd.read_csv(path, dtype=str)
    post = judgments.index[judgments.id.isin(heldout) & (judgments.checkpoint == "post")]
    judgments.loc[post[:7], "score"] = None
    judgments.drop(post[7:12]).to_csv(path, index=False)
    run = finish(study, tmp_path / "run")
    counts = Run(run).table("tables/answer_counts.csv").query("split == 'heldout'").set_index("checkpoint")
    assert counts.missing_scores.to_dict() == {"post": 12, "pre": 0}
    assert claims(run)["behavior_changed"]["n"] == len(heldout) - 12


def frozen(run):
    return {
        name: hash_ for name, hash_ in Run(run).ledger.files().items() if name.startswith(("frozen", "saes"))
    }


@pytest.mark.parametrize(("split", "same"), [("heldout", True), ("discovery", False)])
def test_garbage_in_heldout_rows_changes_nothing_that_is_frozen(bundle_run, tmp_path, split, same):
    study, _ = bundle_study(tmp_path)
    bundle, rng = tmp_path / "bundle", np.random.default_rng(1)
    prompts = pd.read_json(bundle / "prompts.jsonl", lines=True, dtype=str)
    rows, states = (prompts.split == split).to_numpy(), load_file(bundle / "states.safetensors")
    for array in states.values():
        array[rows] = 1000 * rng.normal(size=array[rows].shape)
    save_file(states, bundle / "states.safetensors")
    judgments = pd.read_csv(bundle / "judgments.csv", dtype=str)
    judgments.loc[judgments.id.isin(prompts.id[rows]), "score"] = "0.123"
    judgments.to_csv(bundle / "judgments.csv", index=False)
    prompts.loc[rows, "prompt"] = [f"garbage {number}" for number in range(rows.sum())]
    prompts.to_json(bundle / "prompts.jsonl", orient="records", lines=True)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", tmp_path / "run", "--until", "freeze")
    assert (frozen(tmp_path / "run") == frozen(bundle_run)) is same


def test_garbage_in_heldout_prompts_changes_nothing_that_models_freeze(finished_run, tmp_path):
    study, _ = copy_of(finished_run, tmp_path)
    mapdiff("init", tmp_path / "other", "--like", study, "--post", tmp_path / "post")
    prompts = pd.read_json(tmp_path / "prompts.jsonl", lines=True, dtype=str)
    rows = prompts.split == "heldout"
    prompts.loc[rows, "prompt"] = [f"garbage {'x' * number}" for number in range(rows.sum())]
    prompts.to_json(tmp_path / "prompts.jsonl", orient="records", lines=True)
    mapdiff("lock", tmp_path / "other")
    mapdiff("run", tmp_path / "other", "--out", tmp_path / "again", "--until", "freeze")
    assert frozen(tmp_path / "again") == frozen(finished_run)


def test_the_door_opens_only_on_both_seals_and_only_for_later_stages(tmp_path):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    assert "mapdiff lock" in refusal("run", study, "--out", run)
    mapdiff("lock", study)

    def context(heldout):
        return StageRun(Study(study), Ledger(run / "ledger.jsonl"), "probe", heldout=heldout)

    for until in ("candidates", "freeze"):
        mapdiff("run", study, "--out", run, "--until", until)
        assert not list(run.rglob("*heldout*"))
        with pytest.raises(Refusal, match="stay closed"):
            context(True).prompts("heldout")
    mapdiff("run", study, "--out", run, "--until", "heldout-capture")
    assert set(context(True).prompts("heldout").split) == {"heldout"}
    for name in ("states/heldout.safetensors", "plan/prompts.jsonl"):
        with pytest.raises(Refusal, match="stay closed"):
            context(False).path(name)


def test_only_what_depends_on_a_change_is_rebuilt(tmp_path):
    study, run = bundle_study(tmp_path)[0], tmp_path / "run"
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "candidates")
    edit_plan(study, relationships=QUICK["relationships"] | {"shortlist": 10})
    shown = dict(line.split(maxsplit=1) for line in mapdiff("status", run, "--study", study).splitlines()[1:])
    assert (shown["maps"], shown["freeze"]) == ("done", "to do")
    assert shown["screen"] == "stale: relationships changed  <- next"
    mapdiff("amend", study, "--reason", "a shorter list")
    since = len(Run(run).ledger.entries)
    mapdiff("run", study, "--out", run, "--until", "candidates")
    assert stages_run(run, since) == ["screen", "candidates"]
    assert len(Run(run).table("tables/shortlist.csv")) == 10


def test_a_lost_or_altered_artifact_of_an_unfinished_run_is_made_again(bundle_run, tmp_path):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    since = len(Run(run).ledger.entries)
    (run / "states/development.safetensors").unlink()
    (run / "tables/terms.csv").write_text("tampered")
    mapdiff("run", study, "--out", run)
    assert stages_run(run, since) == ["capture", "heldout-decompose", "claims"]
    assert claims(run) == claims(bundle_run)


def test_a_folder_with_other_files_is_not_made_a_run(bundle_run, tmp_path):
    study, _ = copy_of(bundle_run, tmp_path)
    assert "not empty" in refusal("run", study, "--out", tmp_path / "bundle")
    assert "heldout-capture" in refusal("run", study, "--out", tmp_path / "new", "--until", "frieze")


def test_sampled_draws_are_averaged_and_a_zero_dose_repeats_them(finished_run, tmp_path):
    study = tmp_path / "sampled"
    mapdiff("init", study, "--like", finished_run.parent / "study", "--post", finished_run.parent / "post")
    edit_plan(study, generation={"temperature": 1, "draws": 2}, intervention={"arms": ["undo"], "doses": []})
    run = Run(finish(study, tmp_path / "run"))
    draws = run.table("answers/heldout.parquet").groupby(["id", "checkpoint"]).tokens.nunique()
    assert len(draws) == 120 and draws.mean() > 1.5
    assert "split_half_reliability" in set(run.table("tables/score_checks.csv").measure)
    checks = run.table("tables/ordinary_tasks.csv").set_index("check")
    assert checks.status["zero_dose_changes_nothing"] == "pass"
    assert "verifies" in mapdiff("verify", run.folder)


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
    mapdiff("init", study, "--bundle", bundle, "--method", 1)
    saes = {kind: str(finished_run / "saes" / kind) for kind in ("context", "answer")}
    instrument = {"kind": "factual", "nli": {"model": str(finished_run.parent / "nli")}}
    edit_plan(study, saes=saes, instrument=instrument, **QUICK)
    again = finish(study, tmp_path / "run")
    for name in ("behavior_changed", "relationships_replicate", "predicts_behavior"):
        assert claims(again)[name]["estimate"] == pytest.approx(claims(finished_run)[name]["estimate"])
    for name in ("tables/map_fit.csv", "tables/weights_text.csv"):
        pd.testing.assert_frame_equal(Run(again).table(name), run.table(name))
