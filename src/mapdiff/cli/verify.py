"""`mapdiff verify`: a run checked from its own folder, with no model and no network."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd

import mapdiff.method.pipeline  # noqa: F401 (it registers every table's schema)
from mapdiff.codehash import analysis_hash
from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.legacy import OldRun, open_record
from mapdiff.legacy import claims as old_claims
from mapdiff.legacy import standing as old_standing
from mapdiff.method.claims import cited_tables, decide
from mapdiff.plan.hypotheses import EVERY_CLAIM
from mapdiff.record import seals
from mapdiff.record.history import SEALS
from mapdiff.record.ledger import Ledger
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import CLAIMS, LEDGER_FILE, PLAN_COPY, SITE_COPY, Run, can_be_rebuilt, is_for_site
from mapdiff.record.standing import standing
from mapdiff.record.timestamp import check_timestamp
from mapdiff.report.corrections import corrections
from mapdiff.report.record_copy import unzip_record
from mapdiff.report.text import printable
from mapdiff.runner.stage import fingerprints

RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9
ARTIFACT_FOLDERS = (
    *("answers", "frozen", "judgments", "pilot", "plan", "preview"),
    *("rows", "saes", "seals", "states", "tables", "used"),
)
# A newer mapdiff may word these differently. They decide nothing.
WORDING = {"reason", "exploratory_because", "what", "needs"}


class _Rules(NamedTuple):
    """The checks that depend on a record's method."""

    claim_ids: Callable[[Any], Iterable[str]]
    fingerprints: Callable[[Ledger], dict[str, str]]
    standing: Callable[[Any], Any]
    decide: Callable[[Any], dict[str, Any]]
    cited_tables: Callable[[Any], dict[str, pd.DataFrame]]


_LIVE = _Rules(
    claim_ids=lambda _: EVERY_CLAIM,
    fingerprints=fingerprints,
    standing=standing,
    decide=decide,
    cited_tables=lambda run: cited_tables(run, seals.latest_plan(run.ledger).settings()),
)
_OLD = _Rules(
    claim_ids=old_standing.claim_ids,
    fingerprints=old_standing.fingerprints,
    standing=old_standing.standing,
    decide=old_claims.decide,
    cited_tables=old_claims.cited_tables,
)


def _rules(run: Run) -> _Rules:
    return _OLD if isinstance(run, OldRun) else _LIVE


def verify(record: Path, roots: Path | None = None) -> list[str]:
    """A summary of the checks that a folder or a zip passed. A failed check is a refusal naming its file."""
    if not record.is_file():
        return verify_folder(record, roots)
    with TemporaryDirectory(prefix="mapdiff-") as scratch:
        folder = unzip_record(record, Path(scratch, "record"))
        try:
            return [line.replace(str(folder), str(record)) for line in verify_folder(folder, roots)]
        except Refusal as fault:
            raise Refusal(str(fault).replace(str(folder), str(record))) from None


def verify_folder(folder: Path, roots: Path | None = None) -> list[str]:
    try:
        # The files come first, since the kind of record is read from its seal.
        _require_none(folder, _files(Run(folder)))
        run = open_record(folder)
        for check in (_seals, _order, _inputs, _rows, _claims):  # each relies on those before it
            _require_none(folder, check(run))
    except (LookupError, TypeError, json.JSONDecodeError) as error:  # forged records need not be whole
        fault = f"{LEDGER_FILE} and the files that it lists are not a run's records ({error!r})"
        raise _failure(folder, [fault]) from None
    corrected = (f"Correction: {paragraph}" for paragraph in corrections(folder))
    return [printable(line) for line in (*_findings(run), *_timestamps(run, roots), *corrected)]


def _require_none(folder: Path, faults: Iterable[str]) -> None:
    if listed := list(faults):
        raise _failure(folder, listed)


def _failure(folder: Path, faults: list[str]) -> Refusal:
    return Refusal(printable("\n  ".join([f"{folder} does not verify:", *faults])))


def _files(run: Run) -> Iterator[str]:
    recorded = run.ledger.files()
    for name in recorded:
        spared = can_be_rebuilt(name) or ((run.folder / SITE_COPY).is_file() and not is_for_site(name))
        if (fault := run.fault(name)) and not (fault == "is missing" and spared):
            yield f"{name} {fault}"
    present = [
        run.folder / CLAIMS,
        *(path for name in ARTIFACT_FOLDERS for path in (run.folder / name).rglob("*")),
    ]
    for path in present:
        name = path.relative_to(run.folder).as_posix()
        if path.is_file() and not path.name.startswith(".") and name not in recorded:
            yield f"{name} is not in the ledger"


def _seals(run: Run) -> Iterator[str]:
    ledger = run.ledger
    latest_plan_hash = None
    for entry in ledger.find(*SEALS):
        if entry.event == "candidates_sealed":
            seal = seals.read_seal(ledger, entry, seals.CandidatesSeal)
            follows = seal.plan == latest_plan_hash == entry.data["plan"] and seal.run == entry.data["run"]
        else:
            follows = seals.read_seal(ledger, entry, seals.PlanSeal).amends == latest_plan_hash
            latest_plan_hash = entry.data["seal"]
        if not follows:
            yield f"{entry.data['path']} does not follow the plan's seal before it"
    plan = seals.latest_plan(ledger)
    sealed = {PLAN_COPY: plan.plan_sha256, PROMPTS: plan.prompts_sha256}
    if candidates := seals.own_candidates(ledger):
        sealed |= seals.read_seal(ledger, candidates, seals.CandidatesSeal).files
    recorded = ledger.files()
    for name, hash_ in sealed.items():
        if recorded.get(name) != hash_:
            yield f"{name} is not the file that was sealed"
    if dropped := set(_rules(run).claim_ids(run)) - {hypothesis.id for hypothesis in plan.hypotheses}:
        path = seals.plan_entries(ledger)[-1].data["path"]
        yield f"{path} lacks the hypothesis {', '.join(sorted(dropped))}"


def _order(run: Run) -> Iterator[str]:
    for position, entry in enumerate(run.ledger.entries):
        if entry.event != "stage":
            continue
        ledger_then = copy.copy(run.ledger)
        ledger_then.entries = run.ledger.entries[:position]
        names = ", ".join(entry.files)
        is_heldout = entry.data["heldout"] or "heldout" in names or CLAIMS in entry.files
        if not seals.plan_entries(ledger_then):
            yield f"{names} was made before the plan was sealed"
        elif is_heldout and not seals.is_open(ledger_then):
            yield f"{names} is held-out work from before the candidates were sealed and the opening recorded"


def _inputs(run: Run) -> Iterator[str]:
    current = run.ledger.files() | _rules(run).fingerprints(run.ledger)
    for entry in run.ledger.stages().values():
        read = entry.data["inputs"] | entry.data["settings"]
        if changed := [name for name, hash_ in read.items() if current.get(name) != hash_]:
            yield f"{', '.join(entry.files)} is stale: {', '.join(changed)} changed since it was made"


def _rows(run: Run) -> Iterator[str]:
    heldout_ids = set(run.table(PROMPTS).query("split == 'heldout'").id)
    folders = ("answers/", "judgments/", "pilot/")
    names = (name for name in run.ledger.files() if name.startswith(folders) and name.endswith(".parquet"))
    tables = {name: run.table(name) for name in names}
    for name, table in tables.items():
        if (table.id.isin(heldout_ids) != ("heldout" in name)).any():
            yield f"{name} holds rows of another split"
        if "answer_sha256" in table:
            answers = name.replace("judgments", "answers")
            judged = table.dropna(subset="answer_sha256").merge(tables[answers], how="left")
            if (judged.text.fillna("").map(sha256) != judged.answer_sha256).any():
                yield f"{name} scores other text than {answers} holds"


def _claims(run: Run) -> Iterator[str]:
    if not run.has(CLAIMS):
        return
    rules = _rules(run)
    for difference in _differences(run.json(CLAIMS), rules.decide(run), ""):
        yield f"{CLAIMS}: {difference}"
    for name, recomputed in rules.cited_tables(run).items():
        stored = run.table(name)[recomputed.columns] if len(recomputed) else run.table(name)
        for difference in _differences(_as_json(stored), _as_json(recomputed), "row"):
            yield f"{name}: {difference}"


def _as_json(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.to_json(orient="records", double_precision=15))


def _differences(stored: Any, recomputed: Any, where: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        for key in sorted(recomputed.keys() - WORDING):
            yield from _differences(stored.get(key), recomputed[key], f"{where} {key}".strip())
    elif isinstance(stored, list) and isinstance(recomputed, list):
        if len(stored) != len(recomputed):
            yield f"{where} has {len(stored)} entries, and should have {len(recomputed)}"
            return
        for number, (old, new) in enumerate(zip(stored, recomputed, strict=True), 1):
            yield from _differences(
                old, new, f"{where} {new.get('id', number) if isinstance(new, dict) else number}"
            )
    elif stored != recomputed and not (
        isinstance(stored, float)
        and isinstance(recomputed, float)
        and math.isclose(stored, recomputed, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
    ):
        yield f"{where} is {stored!r}, but the stored rows and seals give {recomputed!r}"


def _findings(run: Run) -> Iterator[str]:
    ledger = run.ledger
    left_out = [name for name in ledger.files() if not (run.folder / name).is_file()]
    present = len(ledger.files()) - len(left_out)
    yield f"{run.folder} verifies: {len(ledger.entries)} ledger entries, {present} files."
    for entry in ledger.find(*SEALS):
        yield f"{entry.data['path']}: {entry.data['seal']}"
    yield (
        "Every verdict was recomputed from the stored rows." if run.has(CLAIMS) else "It has no verdicts yet."
    )
    if states := list(filter(can_be_rebuilt, left_out)):
        yield f"Left out because they can be rebuilt: {', '.join(states)}."
    if unchecked := [name for name in left_out if name not in states]:
        yield f"Left out, and read by no verdict: {', '.join(unchecked)}."
    if rebuilt := dict.fromkeys(name for entry in ledger.find("rebuilt") for name in entry.files):
        yield f"Rebuilt after the freeze, with perhaps other rounding: {', '.join(rebuilt)}."
    run_standing = _rules(run).standing(run)
    if run_standing.reproduction:
        yield "It is a reproduction: another run opened these held-out rows first."
    yield from (f"{claim} is exploratory. {why}" for claim, why in run_standing.exploratory.items())
    if reused := [name for name, entry in ledger.stages().items() if "reused" in entry.data]:
        yield f"Taken from the run that sealed the candidates, and not made again: {', '.join(reused)}."
    if isinstance(run, OldRun) and run_standing.warning:
        yield f"Warning: {run_standing.warning}"
    yield from _redrawn(ledger)
    plan = seals.latest_plan(ledger)
    yield f"Its plan was sealed by {plan.made_by}, under method {plan.plan.get('method', 1)}."
    if plan.code != analysis_hash():
        yield "The analysis code of this mapdiff differs from the code that made the run."


def _redrawn(ledger: Ledger) -> Iterator[str]:
    """Warn of held-out stages that gave other results on the same inputs, as a remote judge can."""
    made: dict[str, dict[str, str]] = {}
    for entry in ledger.find("stage"):
        task = digest([entry.data[key] for key in ("stage", "inputs", "settings", "code")])
        if entry.data["heldout"] and made.setdefault(task, entry.files) != entry.files:
            yield f"Warning: {entry.data['stage']} ran again on the same inputs, and gave other results."


def _timestamps(run: Run, roots: Path | None) -> Iterator[str]:
    for entry in run.ledger.find(*SEALS):
        seal = run.folder / entry.data["path"]
        if f"{entry.data['path'].removesuffix('.json')}.tsr" not in entry.files:
            yield f"{entry.data['path']} has no independent timestamp."
            continue
        token = seal.with_suffix(".tsr")
        trusted = roots or seal.with_suffix(".pem")
        try:
            time = check_timestamp(seal.read_bytes(), token.read_bytes(), trusted.read_bytes())
        except Refusal as error:
            raise _failure(run.folder, [f"{token}: {error}"]) from None
        whose = (
            f"your roots in {roots}" if roots else "the study's own choice of roots (give yours with --roots)"
        )
        yield f"{entry.data['path']} was timestamped at {time:%Y-%m-%d %H:%M:%S} UTC, under {whose}."
