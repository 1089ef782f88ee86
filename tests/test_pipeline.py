"""A run's folder, its door to the held-out rows, and what it makes again."""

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
    exploratory,
    finish,
    mapdiff,
    refusal,
    tiny_study,
    unfinished_copy_of,
)

from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run
from mapdiff.runner.stage_run import StageRun
from mapdiff.runner.study import Study

CLAIMS = [
    "behavior_changed",
    "relationships_replicate",
    "predicts_behavior",
    "beats_baselines",
    "intervention",
    "restore",
]


def stages_run(run, since=0):
    return [entry.data["stage"] for entry in Run(run).ledger.entries[since:] if entry.event == "stage"]


def test_every_claim_has_an_estimate_and_cites_a_stored_file(finished_run):
    records = claims(finished_run)
    assert list(records) == CLAIMS
    for claim in records.values():
        assert claim["statement"] and claim["kind"] == "confirmatory" and claim["n"] > 0
        assert claim["sha256"] == file_sha256(finished_run / claim["artifact"])
    del records["intervention"]  # its features fire on too few of these prompts for an interval
    for claim in records.values():
        assert claim["interval"][0] < claim["estimate"] < claim["interval"][1]
    assert "Every verdict was recomputed" in mapdiff("verify", finished_run)


def test_the_tables_have_the_documented_names(finished_run):
    relationships = pd.read_csv(finished_run / "tables/relationships.csv", dtype=str)
    assert {"context_feature", "answer_feature", "sensitivity"} <= set(relationships)
    assert {"context_name", "answer_name", "steering", "writing_low", "reading_high"} <= set(relationships)
    assert relationships.writing.notna().any()
    assert set(relationships.replicated) <= {"true", "false"}
    predictors = pd.read_csv(finished_run / "tables/state_baselines.csv").predictor
    assert {"account", "direct", "account_without_maps", "prompt_ngrams"} <= set(predictors)
    fit = pd.read_csv(finished_run / "tables/map_fit.csv").query("split == 'heldout'")
    assert sorted(fit.checkpoint + " " + fit.predictor) == [
        f"{c} {p}" for c in ("post", "pre") for p in ("identity_bias", "map")
    ]


def test_a_second_run_redoes_nothing(finished_run, tmp_path):
    study, run = copy_of(finished_run, tmp_path)
    before = (run / "ledger.jsonl").read_bytes()
    assert "unchanged" in mapdiff("lock", study)
    assert "behavior_changed" in mapdiff("run", study, "--out", run)
    assert (run / "ledger.jsonl").read_bytes() == before
    assert {line.split()[1] for line in mapdiff("status", run).splitlines()[1:-1]} == {"done"}


def made_before_the_opening(study, run):
    """The hashes of all that a run has written by its freeze, but for its copy of the plan."""
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run, "--until", "freeze")
    files = Run(run).ledger.files()
    assert "frozen/candidates.csv" in files
    return {name: hash_ for name, hash_ in files.items() if not name.startswith(("plan", "seals"))}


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
    made = made_before_the_opening(study, tmp_path / "run")
    assert (made.items() <= Run(bundle_run).ledger.files().items()) is same


def test_garbage_in_heldout_prompts_changes_nothing_that_models_freeze(finished_run, tmp_path):
    study = tiny_study(tmp_path)
    prompts = pd.read_json(tmp_path / "prompts.jsonl", lines=True, dtype=False)
    rows = prompts.split == "heldout"
    prompts.loc[rows, "prompt"] = [f"garbage {'x' * number}" for number in range(rows.sum())]
    prompts.to_json(tmp_path / "prompts.jsonl", orient="records", lines=True)
    made = made_before_the_opening(study, tmp_path / "run")
    assert made.items() <= Run(finished_run).ledger.files().items()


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
    (run / "states/development.safetensors").write_text("tampered")
    (run / "tables/terms.csv").write_text("tampered")
    mapdiff("run", study, "--out", run)
    assert stages_run(run, since) == ["heldout-decompose", "claims"]
    assert [entry.data["stage"] for entry in Run(run).ledger.find("rebuilt")] == ["capture"]
    assert claims(run) == claims(bundle_run)


@pytest.mark.parametrize(("stale", "rebuilt"), [("terms", []), ("map_fit", ["capture"])])
def test_missing_states_are_rebuilt_only_for_a_stage_that_reads_them(bundle_run, tmp_path, stale, rebuilt):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    (run / "states/development.safetensors").unlink()
    (run / f"tables/{stale}.csv").write_text("tampered")
    mapdiff("run", study, "--out", run)
    assert [entry.data["stage"] for entry in Run(run).ledger.find("rebuilt")] == rebuilt
    assert claims(run) == claims(bundle_run)


def test_a_folder_with_other_files_is_not_made_a_run(bundle_run, tmp_path):
    study, _ = copy_of(bundle_run, tmp_path)
    assert "not empty" in refusal("run", study, "--out", tmp_path / "bundle")
    assert "heldout-capture" in refusal("run", study, "--out", tmp_path / "new", "--until", "frieze")


def test_a_reproduction_reuses_the_account_and_the_sealed_test(finished_run, tmp_path):
    study, first = copy_of(finished_run, tmp_path)
    assert "6 of 6 verdicts" in mapdiff("run", study, "--out", tmp_path / "again", "--reuse", first)
    assert not exploratory(tmp_path / "again")


@pytest.mark.parametrize(
    ("change", "lost"), [({"claims": {"restore": 0.01}}, {"restore"}), ({"names": {"terms": 2}}, set())]
)
def test_an_amendment_touches_only_its_own_claims(bundle_run, tmp_path, change, lost):
    study, run = unfinished_copy_of(bundle_run, tmp_path)
    edit_plan(study, **change)
    mapdiff("amend", study, "--reason", "second thoughts", "--yes")
    assert exploratory(finish(study, run)) == lost


def test_other_features_to_restore_cost_no_other_claim_its_standing(finished_run, tmp_path):
    study, run = unfinished_copy_of(finished_run, tmp_path)
    edit_plan(study, restore={"features": 2})
    mapdiff("amend", study, "--reason", "fewer features", "--yes")
    assert exploratory(finish(study, run)) == {"restore"}
    assert Run(run).table("tables/restored.csv").place.max() == 2
