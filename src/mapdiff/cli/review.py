"""`mapdiff review`: the packet, and the record of a review or its waiver."""

import re
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import pandas as pd

from mapdiff.cli.labels import judged_answers
from mapdiff.cli.lock import plan_subject
from mapdiff.data.refusals import listing
from mapdiff.errors import Refusal
from mapdiff.files import digest, file_sha256
from mapdiff.judges import scorer_files
from mapdiff.method.search.candidates import CANDIDATES
from mapdiff.plan.instrument import PythonSettings, names_claude
from mapdiff.plan.toml import PLAN_FILE
from mapdiff.progress import console
from mapdiff.record.codex import ask_codex
from mapdiff.record.history import HISTORY_FILE, mirror, open_history
from mapdiff.record.ledger import Ledger
from mapdiff.record.packet import QUESTIONS, QUESTIONS_FILE, write_packet
from mapdiff.record.run import CLAIMS, LEDGER_FILE, PARTS, Run, exclusive
from mapdiff.record.seals import is_old, latest_plan
from mapdiff.runner.old_studies import require_unopened
from mapdiff.runner.stage import candidate_files, is_finished
from mapdiff.runner.stops import ReviewNeeded
from mapdiff.runner.study import Study

SAMPLE_ROWS = 60
LISTED_FILE = re.compile(r"^- `(.+)`: ([0-9a-f]{64})\n", re.MULTILINE)
T = TypeVar("T")


def review(
    study: Study, out: Path, *, codex: bool, findings: Path | None, reviewer: str | None, waiver: str | None
) -> str:
    """Write a packet on the results, else the candidates, else the plan, and record any review of it."""
    if codex + (findings is not None) + (waiver is not None) > 1:
        raise Refusal("Give only one of --codex, --import and --waive.")
    if (findings is None) != (not reviewer):
        raise Refusal("--import and --reviewer go together: give the findings, and who made them.")
    if names_claude(reviewer or ""):
        raise Refusal("The method rules out Claude and Anthropic's API as reviewer. Ask another.")
    if is_old(study.history):
        require_unopened(study)  # an unopened one may need a review of its migration
    run = Run(out) if (out / LEDGER_FILE).is_file() and not is_old(Ledger(out / LEDGER_FILE)) else None
    of, subject, files = _packet(study, run)
    packet = study.folder / "review-packet"
    if not (additions := _additions(packet)):
        write_packet(packet, files)
    elif findings is None and waiver is None:  # these two need no new packet
        raise Refusal(
            f"{packet} has {listing(additions)}, which mapdiff did not write as they are now, and a new "
            "packet would replace them. Move them out of that folder."
        )
    who: dict[str, object]
    if codex:
        text, blocking = ask_codex(packet)
        who = {"reviewer": "Codex"} | ({"blocking": blocking} if study.plan.review.codex else {})
    elif findings:
        text = _read(findings)
        who = {"reviewer": str(reviewer)}
    elif waiver is not None:
        text = waiver
        who = {"waiver": waiver.strip()}
    else:
        return f"Wrote a packet on the {of} to {packet}. Nothing was sent, and no review is recorded."
    if not text.strip():
        raise Refusal("The findings, or the reason for the waiver, are empty. Give them in words.")
    with exclusive(out) if run else nullcontext() as ledger, open_history(study.folder) as history:
        name = f"reviews/{len(history.find('reviewed')) + 1:03}-{of}.md"
        history.append(
            "reviewed", {"of": of, "subject": subject, **who}, {name: history.hold(name, text.encode())}
        )
        if ledger and of != "plan":  # an amendment under review reaches the run when it is next run
            mirror(history, ledger)
    return f"Recorded a {'waiver' if waiver else 'review'} of the {of} in {study.folder / name}."


def with_reviews(study: Study, out: Path, work: Callable[[], T]) -> T:
    """Do `work`. If it stops for a review that the plan leaves to Codex, get that and go on."""
    try:
        return work()
    except ReviewNeeded:
        if not (study.plan.review.codex and shutil.which("codex")):
            raise
    console.print("Asking Codex for the review that the plan requires.")
    console.print(review(study, out, codex=True, findings=None, reviewer=None, waiver=None))
    return work()


def _additions(packet: Path) -> list[str]:
    """The files that someone put in an earlier packet, or changed there, such as a referee's findings."""
    if not (packet / QUESTIONS_FILE).is_file():
        return []
    questions = (packet / QUESTIONS_FILE).read_text(encoding="utf-8", errors="replace")
    written = dict(LISTED_FILE.findall(questions))
    if LISTED_FILE.sub("", questions) == QUESTIONS:
        written[QUESTIONS_FILE] = file_sha256(packet / QUESTIONS_FILE)
    present = {path.relative_to(packet).as_posix(): path for path in packet.rglob("[!.]*") if path.is_file()}
    return sorted(name for name, path in present.items() if written.get(name) != file_sha256(path))


def _read(findings: Path) -> str:
    try:
        return findings.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{findings} is not UTF-8 text. Save the findings as plain text or Markdown.") from None


def _packet(study: Study, run: Run | None) -> tuple[str, str, dict[str, bytes]]:
    """What is reviewed, its hash, and the files. Only a packet on the results has held-out prompts."""
    sealed = [study.folder / PLAN_FILE, *study.folder.glob(HISTORY_FILE), *study.folder.glob("seals/*.json")]
    files = {path.relative_to(study.folder).as_posix(): path.read_bytes() for path in sealed}
    if isinstance(settings := study.plan.instrument, PythonSettings):
        files["scorer.txt"] = scorer_files.source(settings, study.folder)
        named = scorer_files.names_for_review(settings, study.folder)
        files |= {
            f"scorer/{name}.txt": text for name, text in scorer_files.texts(named, study.folder).items()
        }
    of = "plan"
    subject = plan_subject(study)
    shown = PARTS["development"]
    if run and run.has(CANDIDATES) and _is_current(study, run):
        if is_finished(run.ledger):
            of = "results"
            subject = run.sha256(CLAIMS)
            shown = (*shown, "heldout")
        else:
            of = "candidates"
            subject = digest(candidate_files(run.ledger))
        for name in run.ledger.files():
            if name.endswith((".csv", ".json")) and name.startswith(("tables/", "frozen/", CLAIMS)):
                files[name] = run.path(name).read_bytes()
        answers = judged_answers(run)
        files["sample_answers.json"] = _json(answers.sample(min(SAMPLE_ROWS, len(answers)), random_state=0))
    prompts = study.prompts.query("not private").drop(
        columns=["messages", "answer_pre", "answer_post", "private"]
    )
    sample = prompts[prompts.split.isin(shown)].sample(frac=1, random_state=0)
    files["sample_prompts.json"] = _json(
        sample.groupby(["split", "family"]).head(2).groupby("split").head(SAMPLE_ROWS)
    )
    files["split_sizes.json"] = _json(
        prompts.groupby(["split", "kind"])[["id", "item", "family"]].nunique().reset_index()
    )
    return of, subject, files


def _is_current(study: Study, run: Run) -> bool:
    sealed = latest_plan(run.ledger)
    if not is_finished(run.ledger):
        return not sealed.changes(study.seal)
    # A review is copied into the run with all the history before it, which must hold no later amendment.
    return sealed == latest_plan(study.history) and not sealed.changes_besides_code(study.seal)


def _json(table: pd.DataFrame) -> bytes:
    return table.to_json(orient="records", indent=1).encode()
