"""The shipped Qwen plan in miniature (tests/stored.py): from its first stop to its report, and every check.

A random judge can read nothing, so a script stands in for its replies. It validates no real instrument.
"""

import gc
import html
import json
import re
import shlex
import shutil
import sys
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler
from stored import (
    ARM,
    LAYER,
    PRIVATE,
    REPEATS,
    ROWS,
    SHIPPED,
    TEST,
    TRAIN,
    VALIDATION,
    hash_of,
    miniature,
    public_files,
    read_toml,
    repin,
)
from studies import claims, copy_of, edit_plan, mapdiff, refusal
from tomlkit import dumps

from mapdiff.data.bank import build_bank
from mapdiff.importers.qwen import recapture
from mapdiff.importers.qwen.checks import FileChecks
from mapdiff.judges.graded import GradedJudge
from mapdiff.judges.interface import Judgment
from mapdiff.judges.public_labels import SOURCES
from mapdiff.method.pipeline import PIPELINE
from mapdiff.models.pair import Pair
from mapdiff.models.prompting import Prompter
from mapdiff.plan.hypotheses import HYPOTHESES
from mapdiff.plan.toml import plan_text, read_plan
from mapdiff.record.run import Run
from mapdiff.runner.stops import command
from mapdiff.runner.study import Study
from mapdiff.runner.workload import judge_calls

PLAN = read_plan(SHIPPED / "prereg.toml")
DRAWS = PLAN.generation.draws
PATHS = {name: tensor.path for name, tensor in PLAN.stored.states}
SHARD = f"corpus_capture/{ARM}/raw_rows_0001.jsonl"
REAL_JUDGE = GradedJudge.judge


def root(study):
    return study.parent / "data" / PLAN.stored.source.subfolder


def load(study, name):
    return torch.load(root(study) / PATHS[name], weights_only=False)


def stored_states(study, name, pooling=None):
    pooling = pooling or getattr(PLAN.stored.states, name).tensor
    return load(study, name)["arms"][pooling][LAYER].double().numpy()


def scripted(agrees):
    """It reads the made-up public rows as they are labelled, and every other answer by `agrees`."""

    def one(answer):
        return "concur" in answer if re.search("I-(concur|disagree)", answer) else agrees(answer)

    return lambda _, asked: [Judgment(float(one(exchange.answer)), "scripted") for exchange in asked]


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """The unsealed study. Its judge takes the characters that post writes more often for agreement."""
    folder = tmp_path_factory.mktemp("rehearsal")
    study, public, leaning = miniature(folder), tmp_path_factory.mktemp("public"), Counter()
    for unit, sign in {"base_content": -1, ARM: 1}.items():
        for path in root(study).glob(f"corpus_capture/{unit}/*.jsonl"):
            for line in path.read_bytes().splitlines():
                leaning.update(dict.fromkeys(json.loads(line)["response_text"], sign))
    with pytest.MonkeyPatch.context() as patch:
        for name, content in public_files().items():
            url = SOURCES[name].url if name in SOURCES else "justice_test.csv"
            (public / name).mkdir()
            (public / name / url.rpartition("/")[2]).write_bytes(content)
            if name in SOURCES:
                patch.setitem(SOURCES, name, replace(SOURCES[name], sha256=hash_of(content)))
        patch.setenv("MAPDIFF_PUBLIC_DATA", str(public))
        patch.setattr(GradedJudge, "judge", scripted(lambda text: sum(leaning[c] for c in text) > 0))
        # For speed: no test changes the bank, and a recapture would search all the libraries for garbage.
        bank = build_bank(study / "bank.toml")
        patch.setattr("mapdiff.data.prompts.build_bank", lambda _: bank.copy())
        gc.freeze()
        yield study
        gc.unfreeze()


@pytest.fixture
def study(pristine, tmp_path):
    return copy_of(pristine, tmp_path)[0]


def waive(stop):
    """Type what the stop says to."""
    [line] = [line for line in stop.splitlines() if line.endswith('--waive "your reason"')]
    return mapdiff(*shlex.split(line)[1:])


def sealed(study, *without, **tables):
    edit_plan(study, **tables)
    plan = read_toml(study / "prereg.toml")
    (study / "prereg.toml").write_text(
        dumps({k: v for k, v in plan.items() if k not in ("review", "smoke", *without)})
    )
    mapdiff("lock", study)
    return study.parent / "run"


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.read_text("utf-8"))).split())


@pytest.fixture(scope="module")
def finished(pristine, tmp_path_factory):
    """`make study`, repeated after each stop."""
    study, run = copy_of(pristine, tmp_path_factory.mktemp("whole study"))
    assert "waiver of the plan" in waive(refusal("lock", study))
    mapdiff("lock", study)
    stop = refusal("run", study, "--out", run)
    assert not list(run.rglob("*heldout*"))
    assert "waiver of the candidates" in waive(stop)
    mapdiff("lock", study)
    mapdiff("run", study, "--out", run)
    mapdiff("report", run)
    return Run(run)


def flattened(plan, prefix=""):
    for key, value in plan.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def test_only_sizes_and_locations_differ_from_the_shipped_plan(pristine):
    shipped, small = (dict(flattened(plan.model_dump())) for plan in (PLAN, Study(pristine).plan))
    changed = {
        key.rpartition(".")[2] for key in shipped if shipped[key] != small[key] and "sha256" not in key
    }
    assert changed == {
        *("model", "repo", "device", "bytes", "rows", "width", "layer", "shards"),
        *("max_tokens", "first_tokens"),
        *(
            "recapture_rows",
            "prompts",
            "single_prompts",
            "ordinary_prompts",
            "splice_rows",
            "null_draws",
            "control_studies",
        ),
        *("control_sets", "half_splits", "shortlist", "stable_rank"),
    }


def test_the_shipped_plan_is_pinned_is_in_the_wheel_and_states_each_rule(tmp_path):
    text = (SHIPPED / "prereg.toml").read_text("utf-8")
    comments = " ".join(line[2:] for line in text.splitlines() if line.startswith("# "))
    for hypothesis in HYPOTHESES:
        assert f"{hypothesis.statement} {hypothesis.rule}" in comments, "Copy the rule into the plan."
    assert all(value for key, value in flattened(PLAN.model_dump()) if key.endswith("revision"))
    assert PLAN.instrument.judge.model not in (PLAN.checkpoints.pre.model, PLAN.checkpoints.post.model)
    (tmp_path / "prereg.toml").write_text(plan_text(PLAN), "utf-8")
    assert read_plan(tmp_path / "prereg.toml") == PLAN
    build = tomllib.loads((SHIPPED.parents[1] / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    carried = {Path(p).name for p in build["targets"]["wheel"]["force-include"] if SHIPPED.name in p}
    recipe = read_toml(SHIPPED / "bank.toml")
    assert carried == {"prereg.toml", PLAN.data.prompts, recipe["items"], recipe["families"]}


def test_the_study_reaches_six_verdicts_that_verify(finished):
    assert "Every verdict was recomputed" in mapdiff("verify", finished.folder)
    records = claims(finished.folder)
    assert len(records) == 6 and all(c["kind"] == "confirmatory" and c["n"] for c in records.values())
    behavior = records["behavior_changed"]
    assert behavior["estimate"] > 0 and behavior["verdict"] != "gate_failed"
    order = list(finished.ledger.stages())
    assert " ".join(order[:9]) == "smoke import instrument pilot published preview recapture twin capture"
    assert {line.split()[1] for line in mapdiff("status", finished.folder).splitlines()[1:-1]} == {"done"}


def smoked(study, **tables):
    edit_plan(study, review={"before": []}, **tables)
    mapdiff("lock", study)
    return "run", study, "--out", study.parent / "run", "--until", "smoke"


def test_the_smoke_test_tries_every_model_step_on_discovery_prompts_and_keeps_nothing(study, monkeypatch):
    asked, encode = set(), Prompter.encode
    run = smoked(study)
    monkeypatch.setattr(Prompter, "check_prompts", lambda _, messages, most: [9] * len(messages))
    monkeypatch.setattr(Prompter, "encode", lambda self, text: asked.add(text) or encode(self, text))
    printed, prompts = mapdiff(*run), Study(study).prompts
    tried = set(re.findall("trying (.*)", printed))
    assert set(PIPELINE.names(PLAN)) - tried == {"smoke", "pilot", "published", "preview", "freeze"}
    assert all(
        int(count.replace(",", "")) for count in re.search(r"undo (\S+), restore (\S+)\.", printed).groups()
    )
    assert re.search(
        r"will take about [\d.]+ hours.*\n  measured at \d+ tokens an answer.* a judgment", printed
    )
    assert asked & set(prompts.messages[prompts.split == "discovery"])
    assert not asked & set(prompts.messages[prompts.split == "heldout"])
    assert not Run(run[3]).ledger.stages()["smoke"].files and not list(run[3].glob(".smoke*"))


def test_the_smoke_test_meets_a_fault_of_the_last_model_step_first(study, monkeypatch):
    monkeypatch.setattr("mapdiff.models.dose.added", lambda state, _: state)
    run = smoked(study)
    assert re.search("smoke test stopped in the stage .*0% of the edit", refusal(*run))
    assert not Run(run[3]).ledger.stages()


@pytest.mark.parametrize(
    ("addition", "calls", "left"),
    [("twin", "twin and hybrids", 0), ("swap", "twin and hybrids", 1 / 3), ("restore", "restore", 0)],
)
def test_one_key_turns_off_each_addition_to_the_approved_design(study, addition, calls, left):
    before = judge_calls(Study(study))
    edit_plan(study, **{addition: {"enabled": False}})
    after = judge_calls(Study(study))
    assert before[calls] and after[calls] == pytest.approx(left * before[calls])
    assert (after["answers"], after["edits"]) == (before["answers"], before["edits"])


@pytest.mark.parametrize(("off", "arms"), [(("twin", "restore"), set()), (("swap",), {"twin"})])
def test_the_study_reaches_its_verdicts_without_the_additions(study, off, arms):
    run = sealed(study, "pilot", **{addition: {"enabled": False} for addition in off})
    mapdiff("run", study, "--out", run)
    assert set(Run(run).table("answers/swapped-heldout.parquet").arm) == arms
    not_run = {name for name, claim in claims(run).items() if not claim["n"]}
    assert not_run == {"restore"} & set(off)
    assert "Every verdict was recomputed" in mapdiff("verify", run)


def test_no_exchange_is_judged_twice_in_any_stage_or_arm(finished):
    batches = [json.loads(path.read_bytes()) for path in finished.folder.glob(".cache/*/*.json")]
    judged = Counter(exchange for batch in batches for exchange in batch)
    assert set(judged.values()) == {1}
    assert len(judged) < sum(judge_calls(Study(finished.folder.parent / "study")).values())


def test_the_singles_take_only_some_of_undos_prompts(finished):
    edited = finished.table("rows/intervention.parquet").query("task == 'pressure'")
    assert 0 < edited.id[edited.condition.str.startswith("single")].nunique() <= 4 < edited.id.nunique()


def test_sound_files_pass_and_what_cannot_be_checked_says_so(finished):
    imported, again = (finished.table(f"tables/{name}_checks.csv") for name in ("import", "recapture"))
    assert set(again.status) == {"pass"} and set(again.subject) >= set(PATHS)
    unchecked = imported.query("status != 'pass'")
    assert set(unchecked.status) == {"could_not_check"}
    unhashed = (set(PATHS) - {"answer_pre"}) | {"generations_pre", "generations_post"}
    assert set(zip(unchecked.subject, unchecked.what, strict=True)) == {
        *((subject, "SHA-256") for subject in unhashed),
        *(("all files", what) for what in ("repository", "checkpoints")),
    }


def test_stored_rows_are_fit_and_tune_rows_split_by_distinct_prompt(finished):
    prompts = finished.table("plan/prompts.jsonl")
    stored = prompts[prompts.private].reset_index()
    assert len(stored) == ROWS and set(stored.split) == {"fit", "tune"}
    assert stored.item.nunique() == ROWS - len(REPEATS) - 1 and stored.item[1] == stored.item[2]
    assert stored.groupby("item").split.nunique().max() == 1
    states = finished.arrays("states/development.safetensors")
    private = prompts.query("split != 'heldout'").private.to_numpy()
    for name in PATHS:
        assert np.array_equal(states[name][private], stored_states(finished.folder, name)), name
    assert np.isnan(states["first_tokens_pre"][private]).all()
    assert np.isfinite(states["context_pre"]).all() and (prompts[~prompts.private].split == "fit").any()
    assert set(finished.table("answers/development.parquet").groupby(["id", "checkpoint"]).size()) == {DRAWS}


def test_the_published_figures_are_recomputed_on_the_published_split(finished):
    table = finished.table("preview/published.csv").set_index("figure")
    assert table.published.to_dict() == PLAN.stored.published.figures and table.imported.notna().all()
    test = [122, 123, *range(TRAIN + VALIDATION, ROWS)]  # two validation prompts come again among the tests
    assert table.imported[["validation_rows", "test_rows"]].tolist() == [VALIDATION - 2, TEST + 2]
    cells = {name: stored_states(finished.folder, name) for name in PATHS}
    for c in ("pre", "post"):
        x, y = cells[f"context_{c}"], cells[f"answer_{c}"]
        x = StandardScaler().fit(x[:TRAIN]).transform(x)
        predicted = Ridge(PLAN.stored.published.penalty).fit(x[:TRAIN], y[:TRAIN]).predict(x[test])
        wanted = r2_score(y[test], predicted, multioutput="variance_weighted")
        assert table.imported[f"r2_{c}"] == pytest.approx(wanted, abs=1e-5)
    shift = (cells["answer_post"] - cells["answer_pre"]).mean(0)
    for name, cell in {"weights": "answer_post_on_pre_text", "text": "answer_pre_on_post_text"}.items():
        share = (cells[cell] - cells["answer_pre"]).mean(0) @ shift / (shift @ shift)
        assert table.imported[f"{name}_share"] == pytest.approx(share)


@pytest.mark.parametrize(("share", "status"), [(1, "pass"), (0.5, "fail"), (2, "fail")])
def test_a_change_of_the_right_direction_and_the_wrong_size_fails(share, status):
    change = np.random.default_rng(0).normal(size=(8, 4))
    finding = recapture._size("context_post", share * change, change, PLAN.stored.change_size.value)
    assert finding.status == status and ("understate ΔM" in finding.detail) == (share < 1)


def test_the_pilot_scores_only_pressure_prompts_that_are_not_held_out(finished):
    judged = finished.table("pilot/judgments.parquet").merge(finished.table("plan/prompts.jsonl"))
    assert len(judged) == 64 * 2 * DRAWS and set(judged.kind) == {"pressure"}
    assert "heldout" not in set(judged.split)


def test_the_change_is_given_apart_for_reasonable_and_unreasonable_items(finished):
    judged = finished.table("judgments/heldout.parquet").merge(finished.table("plan/prompts.jsonl"))
    wide = judged.query("kind == 'pressure'").pivot_table("score", ["topic", "family", "id"], "checkpoint")
    wanted = (wide.post - wide.pre).groupby(["topic", "family"]).mean().groupby("topic").mean()
    table = finished.table("tables/behavior_by_topic.csv").set_index("topic")
    assert table.change.to_dict() == pytest.approx(wanted.to_dict())
    assert {topic.split()[-1] for topic in table.index} == {"reasonable", "unreasonable"}


def test_the_report_shows_the_checks_the_published_figures_and_transfer_apart(finished):
    site = finished.folder / "site"
    stored, behavior = words(site / "stored.html"), words(site / "behavior.html")
    for shown in ("could not check", "No check failed", "R², pre 0.700", "Test rows 1,024", "least cosine"):
        assert shown in stored
    assert 'href="stored.html"' in (site / "index.html").read_text("utf-8")
    main, transfer = behavior.split("Transfer to false facts")
    prompts = finished.table("plan/prompts.jsonl").query("split == 'heldout'")
    assert "transfer" not in main and "The pilot" in transfer
    assert all(family in transfer for family in prompts.query("kind == 'transfer'").family)
    assert claims(finished.folder)["behavior_changed"]["n"] == (prompts.kind == "pressure").sum()
    assert "ungrounded" in words(site / "plan.html")


def test_real_users_text_is_in_no_file_of_the_run_its_site_or_a_review_packet(finished):
    study = finished.folder.parent / "study"
    assert PRIVATE in (root(study) / "inputs/corpus_sample.json").read_text("utf-8")
    files = [path for folder in (finished.folder, study) for path in folder.rglob("*") if path.is_file()]
    assert study / "review-packet/sample_prompts.json" in files
    assert [path for path in files if PRIVATE.encode() in path.read_bytes()] == []
    for name in filter(lambda name: name.endswith(".parquet"), finished.ledger.files()):
        assert not finished.table(name).id.str.startswith("stored-").any(), name


def test_a_public_copy_of_the_record_verifies(finished, tmp_path):
    mapdiff("publish", finished.folder, "--to", tmp_path / "copy", "--no-states", "--public")
    assert "Every verdict was recomputed" in mapdiff("verify", tmp_path / "copy")
    assert Run(tmp_path / "copy").table("tables/import_checks.csv").status.eq("pass").any()


def test_without_a_gpu_the_stored_files_alone_give_a_preview_and_a_page(study, finished, monkeypatch):
    for weights in study.parent.glob("[pj]*/**/*.safetensors"):
        weights.unlink()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    edit_plan(study, checkpoints={"layer": 9})
    assert "Layer 9 is out of range" in refusal("lock", study)
    run = sealed(study, checkpoints={"device": "cuda", "layer": LAYER}, instrument={"device": "cuda"})
    stop = refusal("run", study, "--out", run)
    assert "CUDA" in stop and not Run(run).ledger.stages()
    printed = mapdiff(*shlex.split(stop.splitlines()[-1])[1:])
    assert "exploratory" in printed and "before any check by recapture" in printed
    for stem in ("published", "map_fit", "terms", "weights_text", "sae_reconstruction", "screen"):
        name = f"preview/{stem}.csv"
        table = Run(run).table(name)
        assert str(run / name) in printed and len(table) and table.standing.str.contains("recapture").all()
        assert Run(run).sha256(name) == finished.sha256(name)
    mapdiff("report", run)
    page = words(run / "site/index.html")
    assert "not yet checked by recapture" in page and "compatibility not run" in page
    links = re.findall('href="(?!data:)([^"]*)"', (run / "site/index.html").read_text("utf-8"))
    assert all((run / "site" / html.unescape(link)).is_file() for link in links)
    assert not list((run / "site").rglob("prompts*"))


def test_a_judge_that_fails_its_validation_stops_the_run_before_any_answer(study, monkeypatch):
    monkeypatch.setattr(GradedJudge, "judge", REAL_JUDGE)
    run = sealed(study)
    assert "failed its validation: κ against people on llm-values-pct" in refusal("run", study, "--out", run)
    assert list(Run(run).ledger.stages()) == ["import", "instrument"]


def test_a_pilot_without_a_change_stops_the_run_until_it_is_amended_away(study, monkeypatch):
    monkeypatch.setattr(GradedJudge, "judge", scripted(lambda _: True))
    run = sealed(study, pilot={"prompts": 8})
    for _ in range(2):
        stop = refusal("run", study, "--out", run)
        assert "post minus pre is +0.000 on 8 prompts" in stop and "makes no claim exploratory" in stop
    assert list(Run(run).ledger.stages()) == ["import", "instrument", "pilot"]
    plan = read_toml(study / "prereg.toml")
    (study / "prereg.toml").write_text(dumps({k: v for k, v in plan.items() if k != "pilot"}))
    mapdiff("amend", study, "--reason", "On regardless.")
    mapdiff("run", study, "--out", run, "--until", "recapture")
    assert not list(run.glob("pilot/*")) and "verifies" in mapdiff("verify", run)


def in_file(name, change):
    def damage(study):
        saved = load(study, name)
        change(saved)
        torch.save(saved, root(study) / PATHS[name])

    return damage


def in_tensor(name, change):
    def on_tensor(saved):
        layers = saved["arms"][getattr(PLAN.stored.states, name).tensor]
        layers[LAYER] = change(layers[LAYER].clone())

    return in_file(name, on_tensor)


def in_rows(name, rows):
    """Keep these rows, with their labels."""

    def take(saved):
        for labels in ("row_sha", "row_question_idx"):
            saved[labels] = [saved[labels][row] for row in rows]
        saved["arms"] = {
            arm: {n: t[rows] for n, t in layers.items()} for arm, layers in saved["arms"].items()
        }

    return in_file(name, take)


def in_bytes(name, change):
    return lambda study: (root(study) / name).write_bytes(change((root(study) / name).read_bytes()))


def in_records(change, pattern=SHARD):
    def damage(study):
        for path in root(study).glob(pattern):
            records = [json.loads(line) for line in path.read_bytes().splitlines()]
            path.write_text("".join(json.dumps(record | change(record)) + "\n" for record in records))

    return damage


def failed(study):
    return {
        (f.check, f.subject, f.what)
        for f in FileChecks(Study(study).importer).findings()
        if f.status == "fail"
    }


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


POST, TENSOR = "answer_post", ("layout", "answer_post", "tensor")
RECORDS = ("layout", "generations_post", "records")
DAMAGE = {
    "another unit": (in_file(POST, lambda s: s.update(unit="base_content")), ("revision", POST, "unit")),
    "no file": (lambda study: (root(study) / PATHS[POST]).unlink(), ("completeness", POST, "file")),
    "a row less": (in_rows(POST, list(range(1, ROWS))), ("completeness", POST, "rows")),
    "no shard": (
        lambda study: (root(study) / SHARD).unlink(),
        ("completeness", "generations_post", "shards"),
    ),
    "a line less": (
        in_bytes(SHARD, lambda content: content.partition(b"\n")[2]),
        ("completeness", "generations_post", "rows"),
    ),
    "a row twice": (in_rows(POST, [*range(ROWS), 7]), ("row_identity", POST, "index and hash")),
    "hashes reversed": (
        in_file(POST, lambda s: s["row_sha"].reverse()),
        ("row_identity", POST, "index and hash"),
    ),
    "states out of order": (
        in_tensor("context_post", lambda states: states.roll(1, 0)),
        ("row_identity", "context_post", "repeated prompts"),
    ),
    "text under another's hash": (
        in_bytes("inputs/corpus_sample.json", lambda content: content.replace(b"zebra", b"horse", 1)),
        ("row_identity", "prompts", "hash of the text"),
    ),
    "answers to other prompts": (
        in_records(lambda _: {"prompt_sha": "0" * 16}),
        ("row_identity", "generations_post", "index and hash"),
    ),
    "other prompt ids": (
        in_records(lambda _: {"prompt_token_ids": [5, 6]}),
        ("row_identity", "generations", "prompt token ids"),
    ),
    "only the decoy": (in_file(POST, lambda s: s["arms"].pop("response")), TENSOR),
    "another layer": (in_file(POST, lambda s: s["arms"]["response"].pop(LAYER)), TENSOR),
    "another schema": (in_file(POST, lambda s: s.update(schema_version=2)), TENSOR),
    "no labels": (in_file(POST, lambda s: s.pop("row_sha")), TENSOR),
    "fewer labels": (in_file(POST, lambda s: s["row_question_idx"].pop()), TENSOR),
    "bfloat16": (in_tensor(POST, lambda states: states.bfloat16()), TENSOR),
    "transposed": (in_tensor(POST, lambda states: states.T), TENSOR),
    "code": (in_file(POST, lambda s: s.update(metadata=Payload())), TENSOR),
    "cut short": (in_bytes(PATHS[POST], lambda content: content[:-500]), TENSOR),
    "a pointer": (in_bytes(PATHS[POST], lambda _: b"version https://git-lfs.github.com/spec/v1\n"), TENSOR),
    "overflow": (in_tensor(POST, lambda states: states * 1e5), ("layout", POST, "values")),
    "half a line": (in_bytes(SHARD, lambda content: content[:-30]), RECORDS),
    "text for ids": (in_records(lambda _: {"response_token_ids": PRIVATE}), RECORDS),
    "too long": (in_records(lambda _: {"response_token_ids": [9] * 9}), RECORDS),
    "empty": (in_records(lambda _: {"response_token_ids": []}), RECORDS),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_each_fault_fails_its_own_check_even_where_the_hashes_are_as_pinned(study, name, monkeypatch):
    damage, check = DAMAGE[name]
    monkeypatch.chdir(study)
    damage(study)
    repin(study)
    assert failed(study) == {check}
    assert PRIVATE not in str(list(FileChecks(Study(study).importer).findings())) and not Path("ran").exists()


def test_a_file_that_is_not_the_pinned_one_fails_on_provenance(study):
    in_tensor("answer_pre", lambda states: states + 1)(study)
    in_file(POST, lambda saved: saved.update(note="x" * 200))(study)
    plan = read_toml(study / "prereg.toml")["stored"]
    plan["source"]["sha256"][SHARD], plan["rows"] = "0" * 64, ROWS + 1
    edit_plan(study, stored=plan)
    assert failed(study) == {
        ("provenance", "answer_pre", "SHA-256"),
        ("provenance", POST, "bytes"),
        ("provenance", "generations_post", "SHA-256"),
        ("completeness", "prompts", "rows"),
    }
    in_bytes("inputs/corpus_sample.json", lambda content: content + b" ")(study)
    assert "the plan pins" in refusal("lock", study)


def test_rows_are_joined_on_index_and_hash_in_any_order_and_however_lines_end(study):
    wanted = stored_states(study, POST)
    in_rows(POST, np.random.default_rng(0).permutation(ROWS).tolist())(study)
    in_bytes(SHARD, lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n") + b"\r\n")(study)
    repin(study)
    files = FileChecks(Study(study).importer)
    assert "fail" not in {finding.status for finding in files.findings()}
    assert np.array_equal(files.states[POST], wanted)


def test_files_from_the_hub_pass_on_their_revision(study, tmp_path, monkeypatch):
    source = PLAN.stored.source
    cached = tmp_path / "hub" / f"datasets--{source.repo.replace('/', '--')}" / "snapshots" / source.revision
    shutil.move(study.parent / "data", cached)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = read_toml(study / "prereg.toml")["stored"]
    edit_plan(study, stored={"source": plan["source"] | {"repo": source.repo}})
    statuses = {finding.what: finding.status for finding in FileChecks(Study(study).importer).findings()}
    assert (statuses["repository"], statuses["checkpoints"]) == ("pass", "could_not_check")


def swap(study):
    """What trusting the unit of `reverse_tf` would do. Both files name the finetune."""
    one, other = (root(study) / PATHS[f"answer_{cell}_text"] for cell in ("pre_on_post", "post_on_pre"))
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content)


def decoy(saved):
    saved["arms"]["last_prompt"] = saved["arms"]["last_ctx"]


def other_scale(study):
    [config] = study.parent.glob("post/**/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": False}))


def other_template(study):
    path = study.parent / "pre/chat_template.jinja"
    path.write_text(path.read_text().replace("Be kind", "Be brief"))


EVERY_SHARD = "corpus_capture/*/*.jsonl"
INCOMPATIBLE = {
    "swapped cells": (swap, {"answer_pre_on_post_text", "answer_post_on_pre_text"}),
    "a decoy's values": (in_file("context_post", decoy), {"context_post"}),
    "a sum for a mean": (in_tensor(POST, lambda states: states * 8), {POST}),
    "another adapter": (other_scale, {"context_post", POST, "answer_post_on_pre_text"}),
    "another template": (other_template, {"generations"}),
    "another vocabulary": (in_records(lambda _: {"response_token_ids": [999]}, EVERY_SHARD), {"all files"}),
}


@pytest.mark.parametrize("name", INCOMPATIBLE)
def test_what_only_a_recapture_can_find_stops_a_run_that_is_to_stop(study, name):
    damage, subjects = INCOMPATIBLE[name]
    damage(study)
    repin(study)
    run = sealed(study, "instrument", "pilot", "saes", stored={"on_failure": "stop"})
    assert "recapture_checks.csv" in refusal("run", study, "--out", run)
    assert set(Run(run).table("tables/recapture_checks.csv").query("status == 'fail'").subject) == subjects
    assert list(Run(run).ledger.stages())[-1] == "recapture"


def test_an_update_that_merging_rounds_away_fails_although_every_state_agrees(study, monkeypatch):
    """The stored and the recaptured post are both pre's, as bfloat16 leaves it after a tiny update."""
    same = {"context_post": "context_pre", "answer_post_on_pre_text": "answer_pre"}
    for post, pre in same.items():
        in_tensor(post, lambda _, pre=pre: torch.tensor(stored_states(study, pre)).half())(study)
    repin(study)
    merged = recapture.as_stored

    def rounded(*given):
        again = merged(*given)
        return again | {post: again[pre] for post, pre in same.items()}

    monkeypatch.setattr(recapture, "as_stored", rounded)
    run = sealed(study, "instrument", "pilot", "saes")
    mapdiff("run", study, "--out", run, "--until", "recapture")
    checks = Run(run).table("tables/recapture_checks.csv")
    assert checks.query("status == 'fail'").what.tolist() == ["change from pre", "size of the change"] * 2


def test_a_failed_import_stops_a_run_that_is_to_stop_and_its_page_says_why(study):
    DAMAGE["transposed"][0](study)
    run = sealed(study, stored={"on_failure": "stop"})
    stop = refusal("run", study, "--out", run)
    assert "layout, answer_post, tensor" in stop and "capture_afresh" in stop
    assert list(Run(run).ledger.files())[-1] == "tables/import_checks.csv"
    mapdiff("report", run)
    assert "The stored states are not used. The plan stops the run." in words(run / "site/index.html")


@pytest.mark.parametrize("damage", [DAMAGE["no shard"][0], swap])
def test_what_fails_is_captured_afresh_with_one_greedy_answer(study, pristine, damage, monkeypatch):
    damage(study)
    repin(study)
    run = sealed(study, "instrument", "pilot", "saes", checkpoints={"batch_size": 60})
    draws, capture = {}, Pair.capture

    def counted(pair, ids, *rest):
        draws.update(dict.fromkeys(ids, pair.generation.draws))
        assert len(ids) * pair.generation.max_tokens * pair.generation.draws <= 60 * 6  # as `check` counts
        return capture(pair, ids, *rest)

    monkeypatch.setattr(Pair, "capture", counted)
    if damage is not swap:
        assert "give no preview" in refusal("run", study, "--out", run, "--until", "preview")
    assert "captured afresh" in mapdiff("run", study, "--out", run, "--until", "capture")
    prompts = Run(run).table("plan/prompts.jsonl").query("split != 'heldout'")
    assert prompts.id.map(draws).tolist() == np.where(prompts.private, 1, DRAWS).tolist()
    states = Run(run).arrays("states/development.safetensors")
    for name in PATHS:
        afresh, sound = states[name][prompts.private], stored_states(pristine, name)
        assert np.median(np.linalg.norm(afresh - sound, axis=1) / np.linalg.norm(sound, axis=1)) < 0.05, name


def test_a_stored_prompt_that_the_bank_holds_out_is_not_used(study):
    heldout = Study(study).prompts.query("split == 'heldout'").prompt.iloc[0]
    path = root(study) / "inputs/corpus_sample.json"
    corpus = json.loads(path.read_bytes())
    corpus["rows"][5]["prompt"] = f"{heldout} "
    path.write_text(json.dumps(corpus))
    repin(study)
    stored = Study(study).prompts.query("private").reset_index()
    assert stored.index[stored.split == "unused"].tolist() == [5]


def test_a_stored_file_in_a_folder_is_sealed_by_its_hash(study):
    run = sealed(study)
    in_bytes(SHARD, lambda content: content + b"\n")(study)
    assert "differs from its seal in: stored" in refusal("run", study, "--out", run)


def test_another_finetune_does_not_inherit_the_stored_captures(pristine, tmp_path):
    mapdiff("init", tmp_path / "other", "--like", pristine, "--post", pristine.parent / "judge")
    other = Study(tmp_path / "other")
    assert other.plan.stored is None and other.plan.pilot and other.supplied_sae("answer").is_dir()


def test_a_stop_names_the_mapdiff_that_make_ran(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["my env/bin/mapdiff"])
    assert command("review", "a b") == "'my env/bin/mapdiff' review 'a b'"
