"""Runs as each release stored them (make_format_1.py, make_method_2.py), under today's code."""

import json
import shutil
from pathlib import Path

import pytest
from forging import forge
from released.variants import VARIANTS, summary, varied, without_gates
from studies import mapdiff, refusal, snapshot

from mapdiff import open_run
from mapdiff.files import json_bytes, sha256
from mapdiff.legacy import OldRun, claims, open_record
from mapdiff.legacy.standing import OTHER_CODE, standing
from mapdiff.record import seals
from mapdiff.record.table_io import table_bytes

RELEASES = {"format_1": "0.1.0", "method_2": "0.2.0"}
DECIDED_BY_THE_RELEASE = json.loads(Path(__file__).with_name("variants.json").read_text())


@pytest.mark.parametrize("archive", RELEASES)
@pytest.mark.parametrize("kind", ["bundle", "models"])
def test_a_finished_run_opens_whole_and_is_never_changed(released, archive, kind):
    run = released / archive / kind / "finished-run"
    before = snapshot(run)
    status = mapdiff("status", run, "--study", run.with_name("finished"))
    assert status.endswith("The run is finished, and is never changed.\n")
    assert status.index("\npower ") < status.index("\nfreeze ") < status.index("\nheldout-capture ")
    verified = mapdiff("verify", run)
    assert "Every verdict was recomputed" in verified and f"by mapdiff {RELEASES[archive]}" in verified
    assert "exploratory" not in verified and "Warning" not in verified
    opened = open_run(run)
    assert len([opened.table(name) for name in opened.tables]) > 30
    assert opened.maps.operator_change.shape[1] == opened.saes.context.encoder.shape[1]
    assert snapshot(run) == before


@pytest.mark.parametrize("archive", RELEASES)
def test_an_old_runs_models_give_its_answers_again(released, archive):
    run = open_run(released / archive / "models/finished-run")
    prompts = run.table("plan/prompts").set_index("id").prompt
    for row in run.table("answers/heldout").sample(3, random_state=0).itertuples():
        answer = run.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint)
        # Those releases kept the bytes of a character that the limit had cut.
        assert row.text.startswith(answer) and row.text.rstrip("\ufffd") == answer.rstrip("\ufffd")
    assert len(run.feature("context", run.table("relationships").context_feature[0]).examples)


def test_the_first_stored_run_verifies_from_its_zip():
    assert "Every verdict was recomputed" in mapdiff("verify", Path(__file__).with_name("run_format_1.zip"))


@pytest.mark.parametrize("archive", RELEASES)
def test_a_frozen_run_opens_and_its_page_holds_no_prompt(released, archive, tmp_path):
    mapdiff("publish", released / archive / "models/frozen-run", "--to", run := tmp_path / "run")
    assert "It has no verdicts yet" in mapdiff("verify", run)
    assert "unfinished. `mapdiff amend`" in mapdiff("status", run)
    assert len(open_run(run).table("frozen/candidates"))
    mapdiff("report", run)
    assert "table-frozen/candidates.csv" in (run / "site/index.html").read_text("utf-8")
    heldout_item = open_record(run).heldout.prompt.iloc[0].split()[-1]
    assert not any(heldout_item.encode() in content for content in snapshot(run / "site").values())


def test_status_says_when_the_study_has_another_plan(released, tmp_path):
    study = shutil.copytree(released / "format_1/models/finished", tmp_path / "study")
    (study / "prereg.toml").write_text((study / "prereg.toml").read_text() + "# changed")
    assert "prereg.toml differs" in mapdiff(
        "status", released / "format_1/models/finished-run", "--study", study
    )


def test_a_finished_run_whose_splits_leaked_opens_with_a_warning(released, tmp_path):
    run = shutil.copytree(released / "format_1/unsplit/leaked-run", tmp_path / "run")
    assert "may now be held out" in mapdiff("verify", run)
    mapdiff("report", run)
    page = (run / "site/index.html").read_text("utf-8")
    assert "Read every claim as exploratory" in page and "Reason: another seed" in page


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_rows_get_the_verdicts_that_the_release_gave_them(released, monkeypatch, variant):
    archive, kind, changes = VARIANTS[variant]
    run = varied(OldRun, changes)(released / archive / kind / "finished-run")
    run.plan = changes.get("plan", dict)(run.plan)
    seal = seals.latest_plan(run.ledger)
    ungated = seal.model_copy(update={"hypotheses": without_gates(seal.hypotheses)})
    monkeypatch.setattr(seals, "latest_plan", lambda _: ungated)
    wanted = {name: pytest.approx(figures) for name, figures in DECIDED_BY_THE_RELEASE[variant].items()}
    assert summary(claims.decide(run)) == wanted


@pytest.mark.parametrize(
    ("archive", "part", "change", "demoted"),
    [
        ("method_2", "title", "New", []),
        ("method_2", "sensitivity", {"prompts": 1}, ["intervention", "restore"]),
        ("format_1", "intervention", {}, ["intervention"]),
        (
            "format_1",
            "maps",
            {},
            ["relationships_replicate", "predicts_behavior", "beats_baselines", "intervention"],
        ),
        ("method_2", "seed", 1, list(claims.ARTIFACTS)),
    ],
)
def test_an_amendment_after_the_opening_demotes_the_claims_that_it_touches(
    released, tmp_path, archive, part, change, demoted
):
    run = open_record(shutil.copytree(released / archive / "models/finished-run", tmp_path / "run"))
    seal = run.json("seals/001-plan.json")
    add_seal(run, "amended", seal | {"plan": seal["plan"] | {part: change}, "reason": "why"})
    assert standing(run).exploratory == dict.fromkeys(
        demoted, "Amended after the held-out rows were opened: why"
    )


def add_seal(run, event, seal, /, **data):
    content = json_bytes(seal)
    files = {"seals/003.json": run.ledger.hold("seals/003.json", content)}
    run.ledger.append(event, {"path": "seals/003.json", "seal": sha256(content), **data}, files)


def test_other_code_or_used_rows_demote_every_claim(released, tmp_path):
    run = open_record(shutil.copytree(released / "method_2/models/finished-run", tmp_path / "run"))
    seal = run.json("seals/002-candidates.json")
    add_seal(run, "candidates_sealed", seal | {"code": "other"}, plan=seal["plan"], run=seal["run"])
    assert standing(run).exploratory == dict.fromkeys(claims.ARTIFACTS, OTHER_CODE)
    run.heldout = run.prompts.query("split == 'fit'").head(1)
    assert all(
        "a run used 1 of their prompts" in standing(run).exploratory[claim] for claim in claims.ARTIFACTS
    )


@pytest.mark.parametrize(
    ("archive", "name", "change", "fault"),
    [
        (
            "format_1",
            "claims.json",
            lambda decided: decided["claims"][0].update(verdict="supported"),
            "changed verdict",
        ),
        (
            "method_2",
            "claims.json",
            lambda decided: decided["gates"][-1].update(passed=True),
            "sensitivity passed",
        ),
        (
            "format_1",
            "rows/relationships.parquet",
            lambda rows: rows.assign(raw=-rows.raw),
            "replicate estimate",
        ),
        (
            "method_2",
            "rows/restore.parquet",
            lambda rows: rows.assign(score=1 - rows.score),
            "restore.csv: row 1",
        ),
    ],
)
def test_a_forged_verdict_or_row_does_not_verify(released, tmp_path, archive, name, change, fault):
    run = open_record(shutil.copytree(released / archive / "models/finished-run", tmp_path / "run"))
    if name == "claims.json":
        change(decided := run.json(name))
        forge(run.folder, name, json_bytes(decided))
    else:
        forge(run.folder, name, table_bytes(name, change(run.table(name)), run.schema_of(name)))
    assert fault in refusal("verify", run.folder)


def test_an_exploration_opens_whole_and_starts_a_plan(released, tmp_path):
    stored = shutil.copytree(released / "method_2/explored", tmp_path / "explored").parent
    folder = stored / "explored/found"
    # It names its local models by where they were.
    record = json.loads((folder / "exploration.json").read_text())
    for name in ("pre", "post"):
        record["checkpoints"][name]["model"] = str(folder.with_name(name))
    (folder / "exploration.json").write_text(json.dumps(record))
    found = open_run(folder)
    finding, prompts = found.table("findings").iloc[0], found.table("prompts").set_index("id").prompt
    assert "zed" in finding.context_name and len([found.table(name) for name in found.tables]) == 7
    assert "q" in found.feature("answer", finding.answer_feature).name
    for row in found.table("answers").head(4).itertuples():
        again = found.generate(prompts[row.id], reader=row.checkpoint, writer=row.checkpoint)
        # That release kept a character that the limit had cut.
        assert again.rstrip("\ufffd \t\n") == row.text.rstrip("\ufffd \t\n")
    assert "site/index.html" in mapdiff("report", folder)
    assert "160 explored prompts" in mapdiff("init", stored / "study", "--from", folder)
