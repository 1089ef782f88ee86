"""Studies and runs as each release stored them (make_format_1.py, make_method_2.py), under today's code."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import claims, edit_plan, exploratory, mapdiff, refusal, snapshot

from mapdiff import open_run
from mapdiff.codehash import analysis_hash, hash_of
from mapdiff.exploration.folder import TABLES, Folder
from mapdiff.rules.method2.paths import NAMES
from mapdiff.store.run import Run

HERE = Path(__file__).parent
KINDS = ("bundle", "models")
RELEASES = {"format_1": "0.1.0, under method 1", "method_2": "0.2.0, under method 2"}


@pytest.fixture
def archive():
    return "format_1"


@pytest.fixture
def stored(archive, tmp_path):
    shutil.unpack_archive(HERE / f"{archive}.tar.xz", tmp_path)
    return tmp_path


def tables(run):
    return [name for name in run.ledger.files() if name.endswith((".csv", ".parquet", ".jsonl"))]


@pytest.mark.parametrize(("method", "released"), [(1, "5d5a6a0e1a6a5d75"), (2, "b42a17b1155acd1f")])
def test_the_rules_of_each_method_are_as_released(method, released):
    folder = HERE.parents[1] / f"src/mapdiff/rules/method{method}"
    modules = [f"mapdiff.rules.method{method}.{path.stem}" for path in folder.glob("[a-z]*.py")]
    assert hash_of([*modules, "mapdiff.rules.column_types"])[:16] == released


@pytest.mark.parametrize("archive", RELEASES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_opens_whole_and_is_never_changed(stored, archive, kind):
    study, run = stored / kind / "finished", stored / kind / "finished-run"
    before = snapshot(run)
    assert "unchanged" in mapdiff("lock", study)
    assert "behavior_changed" in mapdiff("run", study, "--out", run)
    status = mapdiff("status", run, "--study", study)
    assert status.endswith("The run is finished, and is never changed.\n") and "stale" not in status
    verified = mapdiff("verify", run)
    assert "Every verdict was recomputed" in verified and f"by mapdiff {RELEASES[archive]}" in verified
    assert "exploratory" not in verified and "Warning" not in verified
    assert len([Run(run).table(name) for name in tables(Run(run))]) > 30
    assert snapshot(run) == before


def test_the_first_stored_run_verifies(tmp_path):
    with zipfile.ZipFile(HERE / "run_format_1.zip") as archive:
        archive.extractall(tmp_path)
    printed = mapdiff("verify", tmp_path)
    assert "Every verdict was recomputed" in printed and "differs from the code that made the run" in printed
    assert all(len(Run(tmp_path).table(name)) for name in tables(Run(tmp_path)))


@pytest.mark.parametrize("archive", RELEASES)
@pytest.mark.parametrize("state", ["sealed", "frozen"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_study_goes_on_after_one_amendment_to_the_same_numbers(stored, kind, state):
    study, run, wanted = stored / kind / state, stored / kind / f"{state}-run", stored / kind / "finished-run"
    made = Run(run).ledger.stages() if run.exists() else {}
    if json.loads((study / "seals/001-plan.json").read_text())["code"] != analysis_hash():
        assert "costs no claim its standing" in refusal("run", study, "--out", run)
        assert "Amended code: " in mapdiff("amend", study, "--reason", "upgraded")
    mapdiff("run", study, "--out", run)
    assert all(Run(run).ledger.stages()[name] == entry for name, entry in made.items())
    assert "verifies" in mapdiff("verify", run) and not exploratory(run)
    for name, claim in claims(wanted).items():
        assert claims(run)[name]["verdict"] == claim["verdict"]
        for key in ("n", "estimate", "interval"):
            assert claims(run)[name][key] == (claim[key] and pytest.approx(claim[key], rel=1e-3, abs=1e-5))
    for name in (name for name in tables(Run(wanted)) if name.startswith("tables/")):
        now, then = Run(run).table(name), Run(wanted).table(name)
        if name == NAMES:  # where a name's terms weigh the same, rounding breaks the ties in its AUC
            same = np.isclose(now.pop("auc"), then.pop("auc"), rtol=1e-2, atol=1e-3, equal_nan=True)
            assert same.mean() > 0.9
        pd.testing.assert_frame_equal(now, then, rtol=1e-2, atol=1e-3, obj=name)


@pytest.mark.parametrize("archive", ["method_2"])
def test_an_exploration_opens_whole_and_starts_a_plan(stored):
    folder = stored / "explored/found"
    # It names its local models by where they were.
    record = json.loads((folder / "exploration.json").read_text())
    for name in ("pre", "post"):
        record["checkpoints"][name]["model"] = str(folder.with_name(name))
    (folder / "exploration.json").write_text(json.dumps(record))
    found = open_run(folder)
    finding, prompts = found.table("findings").iloc[0], found.table("prompts").set_index("id").prompt
    assert "zed" in finding.context_name and len([Folder(folder).table(name) for name in TABLES]) > 5
    assert "q" in found.feature("answer", finding.answer_feature).name
    for row in found.table("answers").head(4).itertuples():
        assert found.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint) == row.text
    assert "site/index.html" in mapdiff("report", folder)
    assert "160 explored prompts" in mapdiff("init", stored / "study", "--from", folder)


def test_a_finished_run_can_be_reviewed_and_reproduced(stored):
    study, run = stored / "bundle/finished", stored / "bundle/finished-run"
    assert "5 of 5 verdicts" in mapdiff("run", study, "--out", stored / "again", "--reuse", run)
    assert "waiver of the results" in mapdiff("review", study, "--run", run, "--waive", "none at hand")
    assert "finished" in mapdiff("status", run) and "exploratory" not in mapdiff("verify", run)


@pytest.mark.parametrize(
    ("seed", "folder", "lost"), [(0, "frozen-run", 0), (1, "frozen-run", 5), (1, "new", 5)]
)
def test_rows_that_the_old_release_used_count_as_used(stored, seed, folder, lost):
    study, run = stored / "unsplit/frozen", stored / "unsplit" / folder
    edit_plan(study, seed=seed)
    assert ("every claim will be exploratory" in mapdiff("amend", study, "--reason", "upgraded")) == bool(
        lost
    )
    mapdiff("run", study, "--out", run)
    assert len(exploratory(run)) == lost


def test_a_finished_run_whose_splits_leaked_verifies_with_a_warning(stored):
    study, run = stored / "unsplit/leaked", stored / "unsplit/leaked-run"
    for command in (["verify", run], ["run", study, "--out", run]):
        assert "may now be held out" in " ".join(mapdiff(*command).split())
    mapdiff("report", run)
    assert "Read every claim as exploratory" in (run / "site/index.html").read_text("utf-8")


def test_an_unknown_method_is_refused(stored):
    edit_plan(stored / "bundle/sealed", method=99)
    assert "method: " in refusal("amend", stored / "bundle/sealed", "--reason", "newer")
    assert "method" not in json.loads((stored / "bundle/sealed/seals/001-plan.json").read_text())["plan"]
