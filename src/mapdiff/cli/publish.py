"""`mapdiff publish`: a run's record, copied to a folder or a dataset repository, and verified there."""

import json
import re
import shutil
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from mapdiff.cli.verify import verify_folder
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256, keep_line_endings, write_atomic
from mapdiff.legacy import open_record
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import LEDGER_FILE, SITE_COPY, Run, can_be_rebuilt, is_for_site
from mapdiff.record.seals import latest_plan
from mapdiff.report.corrections import CORRECTIONS_FILE, carried_file
from mapdiff.report.record_copy import SITE_NOTE
from mapdiff.runtime.remote import refusing

CARD_FILE = "README.md"
STAND_IN = re.compile("withheld, SHA-256 [0-9a-f]{64}")
TEXT_COLUMNS = (
    "prompt",
    "messages",
    "question",
    "claim",
    "truth",
    "answer_pre",
    "answer_post",
    "text",
    "tokens",
    "raw",
)
CARD = """---
tags: [mapdiff, interpretability, model-diffing]
viewer: false
---

# The record of a mapdiff study

{plan}

| Path | Holds |
| --- | --- |
| `claims.json` | The verdicts, once the study is finished |
| `plan/`, `seals/`, `ledger.jsonl` | The plan with its pins, the prompts, the seals and every event |
| `answers/`, `judgments/` | Raw generations; their scores and the judge's raw output |
| `frozen/`, `saes/` | The candidates; the fitted maps and the SAEs, unless left out |
| `tables/`, `rows/` | The results, and the rows behind them |
| `states/` | Captured states, unless left out: the plan's inputs give them again |
| `corrections.txt` | Corrections made after the seals, if there are any |

`mapdiff verify FOLDER` checks a copy offline and recomputes every verdict.
`mapdiff report FOLDER` renders it. Prompts taken from public data keep the terms of their sources.
"""


def to_folder(source: Path, target: Path, *, states: bool, weights: bool, public: bool) -> str:
    run, names = _record(source, states, weights, public)
    if target.resolve().is_relative_to(source.resolve()) or target.is_file():
        raise Refusal(f"{target} is a file, or lies in the run itself. Name a new folder.")
    present = [path.relative_to(target).as_posix() for path in target.rglob("*") if path.is_file()]
    wanted = run.ledger.files()  # an interrupted copy leaves some of these without their ledger
    others = [name for name in present if name not in wanted or file_sha256(target / name) != wanted[name]]
    outdated = _outdated(run, str(target), others, target / LEDGER_FILE)
    if public:
        _require_fit_for_public(run, set(present) - set(outdated))
    notes = carried_file(source, target / CORRECTIONS_FILE) | _notes(run, present, weights)
    target.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".publishing-", dir=target) as temporary:
        copy = Path(temporary)
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, copy / name)
        for name in outdated:
            (target / name).unlink()
        # A first ledger marks the folder as this run's. An earlier one stays until its files are replaced.
        for name in names[::-1] if LEDGER_FILE in present else names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).replace(target / name)
    for name, content in notes.items():
        write_atomic(target / name, content)
    keep_line_endings(target)
    verify_folder(target)
    return f"Published {len(names)} files to {target}. The copy verifies."


def to_hub(source: Path, repo: str, *, states: bool, weights: bool, public: bool) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    if repo.count("/") != 1:
        raise Refusal(f"{repo} is not a repository's name. Give it as owner/name.")
    run, names = _record(source, states, weights, public)
    api = HfApi()
    remedy = "Check the name and the network, and run `hf auth login` with a token that may write there."
    with (
        TemporaryDirectory(prefix=".publishing-", dir=source) as temporary,
        refusing(f"Publishing to {repo} failed", remedy),
    ):
        api.create_repo(repo, repo_type="dataset", private=not public, exist_ok=True)
        before = api.dataset_info(repo)
        if not public and not before.private:
            raise Refusal(f"{repo} exists and is public. Name a new repository, or give --public.")
        if public and before.private:
            raise Refusal(
                f"{repo} exists and is private, and its history would become public too. Name a new "
                "repository, or leave out --public."
            )
        present = [file.rfilename for file in before.siblings or []]
        copy = Path(temporary)
        for name in {LEDGER_FILE, CORRECTIONS_FILE}.intersection(present):
            api.hf_hub_download(
                repo, name, repo_type="dataset", revision=before.sha, local_dir=copy / "before"
            )
        outdated = _outdated(run, repo, present, copy / "before" / LEDGER_FILE)
        notes = carried_file(source, copy / "before" / CORRECTIONS_FILE) | _notes(run, present, weights)
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, source / name) for name in names),
            *(CommitOperationAdd(name, content) for name, content in notes.items()),
            *(CommitOperationDelete(name) for name in outdated if name not in names),
        ]
        commit = api.create_commit(
            repo,
            changes,
            repo_type="dataset",
            parent_commit=before.sha,
            commit_message="Publish a mapdiff run",
        ).oid
        api.snapshot_download(repo, repo_type="dataset", revision=commit, local_dir=copy / "after")
        # `verify` lets states be absent, and any earlier ledger be whole.
        lost = [name for name in (*names, *notes) if not (copy / "after" / name).is_file()]
        try:
            if lost or Ledger(copy / "after" / LEDGER_FILE).head != run.ledger.head:
                raise Refusal(f"it lacks this run's {(lost or [LEDGER_FILE])[0]}")
            verify_folder(copy / "after")
        except Refusal as fault:
            raise Refusal(f"The copy in {repo} is faulty, so publish again: {fault}") from None
    return (
        f"Published {len(names)} files to the {'public' if public else 'private'} dataset {repo}, "
        f"at revision {commit}. Downloaded again, the copy verifies."
    )


def _record(source: Path, states: bool, weights: bool, public: bool) -> tuple[Run, list[str]]:
    """The run, and the files to copy, its ledger first. The site and the caches are in no ledger."""
    verify_folder(source)
    run = open_record(source)
    # A source that is itself a copy may lack the states, and a site's copy the weights too.
    present = (name for name in (LEDGER_FILE, *run.ledger.files(), SITE_COPY) if (source / name).is_file())
    names = [name for name in present if states or not can_be_rebuilt(name)]
    if not weights:
        names = [name for name in names if is_for_site(name) and name != SITE_COPY]
    if public:
        _require_fit_for_public(run, names)
    return run, names


def _outdated(run: Run, target: str, present: Collection[str], ledger: Path) -> list[str]:
    """The files to delete from an earlier copy of this run. Anything else that is there is refused."""
    earlier = Ledger(ledger)
    earlier_hashes = [entry.hash for entry in earlier.entries]
    run_hashes = [entry.hash for entry in run.ledger.entries]
    is_foreign = not earlier_hashes and any(not name.startswith(".") for name in present)
    if is_foreign or earlier_hashes != run_hashes[: len(earlier_hashes)]:
        raise Refusal(
            f"{target} holds other work: it is not empty, nor an earlier copy of this run. Name another."
        )
    now = run.ledger.files()
    then = earlier.files()
    if taken := sorted((now.keys() - then.keys()) & set(present)):
        raise Refusal(f"{target} holds other work as {taken[0]}, which would be overwritten. Move it away.")
    return [name for name, hash_ in then.items() if name in present and now.get(name) != hash_]


def _require_fit_for_public(run: Run, names: Collection[str]) -> None:
    prompts = run.table(PROMPTS)
    if not (private := set(prompts.id[prompts.private])):
        return
    if exposing := sorted(set(_exposing(run, set(names) & run.ledger.files().keys(), private))):
        raise Refusal(
            f"{', '.join(exposing)} would expose the text of private prompts, or answers to them. "
            "Publish this run privately."
        )
    if states := sorted(filter(can_be_rebuilt, names)):
        raise Refusal(
            f"{len(private):,} prompts are private, and their text might be recovered from states, such as "
            f"{states[0]}. Publish with --no-states to a place that holds none, or privately."
        )


def _exposing(run: Run, names: set[str], private: set[str]) -> Iterator[str]:
    for name in names:
        if not name.endswith((".csv", ".parquet", ".jsonl")):
            continue
        if "id" in (table := run.table(name)):
            cells = (
                table.loc[table.id.isin(private), table.columns.intersection(TEXT_COLUMNS)].stack().dropna()
            )
            for (_, column), cell in cells.items():
                texts = [turn["content"] for turn in json.loads(cell)] if column == "messages" else [cell]
                if not all(map(STAND_IN.fullmatch, texts)):
                    yield name


def _notes(run: Run, present: Collection[str], weights: bool) -> dict[str, bytes]:
    return _card(run, present) | ({} if weights else {SITE_COPY: SITE_NOTE})


def _card(run: Run, present: Collection[str]) -> dict[str, bytes]:
    """The dataset card by its name, or nothing if the copy has one, which its owner may have edited."""
    if CARD_FILE in present:
        return {}
    plan = latest_plan(run.ledger).plan
    # In an indented block, the plan's words stay text.
    paragraphs = (
        textwrap.fill(" ".join(text.split()), 110, initial_indent="    ", subsequent_indent="    ")
        for text in (plan["title"], *plan["caveats"])
    )
    return {CARD_FILE: CARD.format(plan="\n\n".join(paragraphs)).encode()}
