"""`mapdiff verify`: a run checked from its own folder, with no model and no network."""

import copy
import json
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mapdiff.codehash import analysis_hash
from mapdiff.engine.stage import changed_inputs, fingerprints
from mapdiff.errors import Refusal
from mapdiff.files import digest, sha256
from mapdiff.prereg import seals
from mapdiff.prereg.history import SEALS
from mapdiff.prereg.standing import standing
from mapdiff.prereg.timestamp import check_timestamp
from mapdiff.report.corrections import corrections
from mapdiff.report.record_copy import unzip_record
from mapdiff.report.text import printable
from mapdiff.rules.interface import PROMPTS
from mapdiff.rules.method1.paths import ROBUSTNESS
from mapdiff.rules.method2.paths import SWAPPED
from mapdiff.stages import pilot
from mapdiff.stages.claims import decide
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import (
    CLAIMS,
    LEDGER_FILE,
    PARTS,
    PLAN_COPY,
    SITE_COPY,
    Run,
    can_be_rebuilt,
    is_for_site,
)

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-6, 1e-9
ARTIFACT_FOLDERS = (
    *("answers", "frozen", "judgments", "pilot", "plan", "preview"),
    *("rows", "saes", "seals", "states", "tables", "used"),
)
# A newer mapdiff may word these differently. They decide nothing.
WORDING = {"reason", "exploratory_because", "what", "needs"}


def verify(record: Path, roots: Path | None = None) -> list[str]:
    """A summary of the checks that a folder or a zip passed. A failed check is a refusal naming its file."""
    if not record.is_file():
        return _verify_folder(record, roots)
    with TemporaryDirectory(prefix="mapdiff-") as scratch:
        folder = unzip_record(record, Path(scratch, "record"))
        try:
            return [line.replace(str(folder), str(record)) for line in _verify_folder(folder, roots)]
        except Refusal as fault:
            raise Refusal(str(fault).replace(str(folder), str(record))) from None


def _verify_folder(folder: Path, roots: Path | None) -> list[str]:
    run = Run(folder)
    # Each check relies on those before it, so the first that fails ends the list.
    for check in (_files, _seals, _order, _inputs, _rows, _claims):
        try:
            faults = list(check(run))
        except (LookupError, TypeError, json.JSONDecodeError) as error:  # forged records need not be whole
            faults = [f"{LEDGER_FILE} and the files that it lists are not a run's records ({error!r})"]
        if faults:
            raise Refusal(f"{folder} does not verify:" + "".join(f"\n  {fault}" for fault in faults))
    corrected = (f"Correction: {paragraph}" for paragraph in corrections(folder))
    return [printable(line) for line in (*_findings(run), *_timestamps(run, roots), *corrected)]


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
    ledger, previous = run.ledger, None
    for entry in ledger.find(*SEALS):
        if entry.event == "candidates_sealed":
            seal = seals.read_seal(ledger, entry, seals.CandidatesSeal)
            follows = (seal.plan, seal.plan, seal.run) == (previous, entry.data["plan"], entry.data["run"])
        else:
            follows = seals.read_seal(ledger, entry, seals.PlanSeal).amends == previous
            previous = entry.data["seal"]
        if not follows:
            yield f"{entry.data['path']} does not follow the plan's seal before it"
    plan, files = seals.latest_plan(ledger), ledger.files()
    sealed = {PLAN_COPY: plan.plan_sha256, PROMPTS: plan.prompts_sha256}
    if own := seals.own_candidates(ledger):
        sealed |= seals.read_seal(ledger, own, seals.CandidatesSeal).files
    yield from (
        f"{name} is not the file that was sealed"
        for name, hash_ in sealed.items()
        if files.get(name) != hash_
    )
    if dropped := {h.id for h in run.rules.hypotheses} - {h.id for h in plan.hypotheses}:
        path = seals.plan_entries(ledger)[-1].data["path"]
        yield f"{path} lacks the hypothesis {', '.join(sorted(dropped))}"


def _order(run: Run) -> Iterator[str]:
    for position, entry in enumerate(run.ledger.entries):
        if entry.event != "stage":
            continue
        then: Ledger = copy.copy(run.ledger)
        then.entries = run.ledger.entries[:position]
        names = ", ".join(entry.files)
        if not seals.plan_entries(then):
            yield f"{names} was made before the plan was sealed"
        elif (entry.data["heldout"] or "heldout" in names or CLAIMS in entry.files) and not seals.is_open(
            then
        ):
            yield f"{names} is held-out work from before the candidates were sealed and the opening recorded"


def _inputs(run: Run) -> Iterator[str]:
    now = run.ledger.files() | fingerprints(run.ledger)
    for entry in run.ledger.stages().values():
        if changed := changed_inputs(entry, now):
            yield f"{', '.join(entry.files)} is stale: {', '.join(changed)} changed since it was made"


def _rows(run: Run) -> Iterator[str]:
    heldout = set(run.table(PROMPTS).query("split == 'heldout'").id)
    for part in PARTS:
        if (
            run.has(name := SWAPPED.format(part))
            and (run.table(name).id.isin(heldout) != (part == "heldout")).any()
        ):
            yield f"{name} holds rows of another split"
    parts = {part: (f"answers/{part}.parquet", f"judgments/{part}.parquet") for part in PARTS}
    for part, (answers, judgments) in (parts | {"pilot": (pilot.ANSWERS, pilot.JUDGMENTS)}).items():
        for name in filter(run.has, (answers, judgments)):
            if (run.table(name).id.isin(heldout) != (part == "heldout")).any():
                yield f"{name} holds rows of another split"
        if run.has(judgments):
            judged = run.table(judgments).dropna(subset="answer_sha256").merge(run.table(answers), how="left")
            if (judged.text.fillna("").map(sha256) != judged.answer_sha256).any():
                yield f"{judgments} scores other text than {answers} holds"


def _claims(run: Run) -> Iterator[str]:
    if not run.has(CLAIMS):
        return
    yield from (f"{CLAIMS}: {difference}" for difference in _differences(run.json(CLAIMS), decide(run), ""))
    for name, again in run.rules.cited_tables(run, seals.latest_plan(run.ledger).settings()).items():
        if name == ROBUSTNESS and not run.has(name):  # release 0.1.0 did not store it
            continue
        tables = (run.table(name)[again.columns] if len(again) else run.table(name), again)
        stored, recomputed = (json.loads(t.to_json(orient="records", double_precision=15)) for t in tables)
        yield from (f"{name}: {difference}" for difference in _differences(stored, recomputed, "row"))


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
    ledger, found, plan = run.ledger, standing(run), seals.latest_plan(run.ledger)
    left_out = [name for name in ledger.files() if run.fault(name)]
    present = len(ledger.files()) - len(left_out)
    yield f"{run.folder} verifies: {len(ledger.entries)} ledger entries, {present} files."
    yield from (f"{entry.data['path']}: {entry.data['seal']}" for entry in ledger.find(*SEALS))
    yield (
        "Every verdict was recomputed from the stored rows." if run.has(CLAIMS) else "It has no verdicts yet."
    )
    if rebuilt := list(filter(can_be_rebuilt, left_out)):
        yield f"Left out because they can be rebuilt: {', '.join(rebuilt)}."
    if unchecked := [name for name in left_out if name not in rebuilt]:
        yield f"It is a site's copy, without these files, which no verdict reads: {', '.join(unchecked)}."
    if found.reproduction:
        yield "It is a reproduction: another run opened these held-out rows first."
    yield from (f"{claim} is exploratory. {why}" for claim, why in found.exploratory.items())
    if reused := [name for name, entry in ledger.stages().items() if "reused" in entry.data]:
        yield f"Copied from the original run, and not made again: {', '.join(reused)}."
    if found.warning:
        yield f"Warning: {found.warning}"
    yield from _redrawn(ledger)
    yield f"Its plan was sealed by mapdiff {plan.release}, under method {run.method}."
    if plan.code != analysis_hash():
        yield "The analysis code of this mapdiff differs from the code that made the run."


def _redrawn(ledger: Ledger) -> Iterator[str]:
    """Warn of held-out stages that gave other results on the same inputs, as a remote judge can."""
    made: dict[str, dict[str, str]] = {}
    for entry in ledger.find("stage"):
        same = digest([entry.data[key] for key in ("stage", "inputs", "settings", "code")])
        if entry.data["heldout"] and made.setdefault(same, entry.files) != entry.files:
            yield f"Warning: {entry.data['stage']} ran again on the same inputs, and gave other results."


def _timestamps(run: Run, roots: Path | None) -> Iterator[str]:
    for entry in run.ledger.find(*SEALS):
        seal = run.folder / entry.data["path"]
        if f"{entry.data['path'].removesuffix('.json')}.tsr" not in entry.files:
            yield f"{entry.data['path']} has no independent timestamp."
            continue
        token, trusted = seal.with_suffix(".tsr"), roots or seal.with_suffix(".pem")
        try:
            time = check_timestamp(seal.read_bytes(), token.read_bytes(), trusted.read_bytes())
        except Refusal as error:
            raise Refusal(f"{run.folder} does not verify:\n  {token}: {error}") from None
        whose = (
            f"your roots in {roots}" if roots else "the study's own choice of roots (give yours with --roots)"
        )
        yield f"{entry.data['path']} was timestamped at {time:%Y-%m-%d %H:%M:%S} UTC, under {whose}."
