"""The `mapdiff` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import errno
import io
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mapdiff.cli import exploring
from mapdiff.errors import Refusal
from mapdiff.progress import console

if TYPE_CHECKING:
    from mapdiff.runner.study import Study

app = typer.Typer(
    help="What did a finetune change in how a model turns a context into an answer?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
labels = typer.Typer(
    help="Check the instrument against people, on the study's own answers.", no_args_is_help=True
)
app.add_typer(labels, name="labels")

StudyName = Annotated[str, Argument(metavar="STUDY", help="A folder with a prereg.toml, or a shipped study.")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's folder, or the name of its study.")]
RunFolder = Annotated[Path | None, Option(help="The run's folder.", show_default="runs/STUDY")]
NO_RUN = Path(os.devnull)


def _study(name: str, plain: bool = False) -> "Study":
    from mapdiff.cli.locate import study_folder
    from mapdiff.runner.study import Study

    return Study(study_folder(name), plain=plain)


def _out(study: "Study", given: Path | None) -> Path:
    from mapdiff.cli.locate import default_run

    return given or default_run(study.folder)


def _run(name: str) -> Path:
    from mapdiff.cli.locate import run_folder

    return run_folder(name)


app.command()(exploring.explore)
app.command()(exploring.confirm)


@app.command()
def init(
    study: Annotated[Path, Argument(help="The folder for the new plan.")],
    bundle: Annotated[Path | None, Option(help="A folder of states captured elsewhere.")] = None,
    pre: Annotated[str | None, Option(help="The model before: a hub name, name@revision or folder.")] = None,
    post: Annotated[str | None, Option(help="The model after, or a LoRA adapter.")] = None,
    prompts: Annotated[Path | None, Option(help="The prompt bank.")] = None,
    layer: Annotated[int | None, Option(help="With --pre: the block to read, from 0.")] = None,
    like: Annotated[str | None, Option(help="A study whose design to copy.")] = None,
    exploration: Annotated[
        Path | None, Option("--from", help="An exploration, for its pair, layer and format.")
    ] = None,
    finding: Annotated[int | None, Option(help="With --from: the finding to make the behavior.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME=FIELD", help="With --pre: the bank's field for one of mapdiff's columns."),
    ] = None,
    pushback: Annotated[str | None, Option(help="With --pre: the user's second turn.")] = None,
    first_answer: Annotated[
        str | None, Option(metavar="pre|post", help="Whose answer comes before the pushback.")
    ] = None,
    template: Annotated[
        str | None,
        Option(help="With --pre: chat, plain, raw, or a text with {prompt}.", show_default="post's own"),
    ] = None,
    system: Annotated[str | None, Option(help="With --pre: a system prompt for every row.")] = None,
) -> None:
    """Write a complete, commented plan."""
    from mapdiff.cli import init as plans
    from mapdiff.plan.formats import from_option

    options = (bundle, pre, post, prompts, layer, like, exploration, finding, template, system)
    given = sum(value is not None for value in options)
    bank = plans.bank_from(column or [], pushback, first_answer)
    given += len(bank)
    if exploration and given == 1 + bool(prompts) + (finding is not None):
        console.print(plans.from_exploration(study, exploration, prompts, finding))
    elif bundle and given == 1:
        plans.from_bundle(study, bundle)
    elif like and post and given == 2:
        for note in plans.like(study, _study(like).folder, post):
            console.print(note)
    elif pre and post and prompts and not (bundle or like or exploration or finding):
        plans.from_checkpoints(study, pre, post, prompts, layer, bank, from_option(template), system)
    else:
        raise Refusal(
            "Give --from EXPLORATION, with --finding and --prompts if you wish; or --bundle DIR; or --pre, "
            "--post and --prompts; or --like OTHER and --post."
        )
    console.print(
        f"Wrote {study / 'prereg.toml'}. Read and edit it, then `mapdiff check` and `mapdiff lock` it."
    )


@app.command()
def check(study_name: StudyName, out: RunFolder = None) -> None:
    """List all that is missing or wrong, and estimate downloads, time, memory and disk."""
    from mapdiff.cli.check import check
    from mapdiff.runner.old_studies import require_live

    study = _study(study_name)
    require_live(study)
    console.print(check(study, _out(study, out)))


@app.command()
def lock(study_name: StudyName) -> None:
    """Check the plan and seal it."""
    from mapdiff.cli.lock import lock
    from mapdiff.cli.review import with_reviews

    study = _study(study_name)
    console.print(with_reviews(study, NO_RUN, lambda: lock(study)))


@app.command()
def amend(
    study_name: StudyName,
    reason: Annotated[str, Option(help="Why the study changed.")],
    yes: Annotated[bool, Option("--yes", help="Accept that claims lose their standing.")] = False,
    new_candidates: Annotated[
        bool, Option("--new-candidates", help="Give up the sealed candidates, as when their files are lost.")
    ] = False,
) -> None:
    """Record a change to a sealed plan, to its inputs or to the code. It first says what that costs."""
    from mapdiff.cli.lock import amend
    from mapdiff.cli.review import with_reviews

    study = _study(study_name)
    work = partial(amend, study, reason, new_candidates=new_candidates, agrees=lambda: yes or _confirmed())
    console.print(with_reviews(study, NO_RUN, work))


def _confirmed() -> bool:
    try:
        return typer.confirm("Seal it anyway?")
    except typer.Abort:  # nobody is there to answer
        return False


@app.command()
def run(
    study_name: StudyName,
    out: RunFolder = None,
    until: Annotated[str | None, Option(help="The last stage to run, such as freeze.")] = None,
    ray_address: Annotated[
        str | None,
        Option(help="Run the models on Ray: local, for this machine's GPUs, or a head's HOST:PORT."),
    ] = None,
    reuse: Annotated[
        str | None, Option(help="A run to reproduce, or another copy of the sealed candidates' files.")
    ] = None,
    plain: Annotated[bool, Option("--plain", help="Run the checkpoints without the speed-ups.")] = False,
) -> None:
    """Run or resume every analysis of a sealed study."""
    from mapdiff.cli.run import run

    study = _study(study_name, plain)
    original = _run(reuse) if reuse else None
    console.print(run(study, _out(study, out), until, ray_address, original))


@app.command()
def power(
    study_name: StudyName,
    out: RunFolder = None,
    pilot: Annotated[str | None, Option(help="Take the variances from this run, and run nothing.")] = None,
) -> None:
    """Give each claim's smallest detectable effect, and the rows and families needed."""
    from mapdiff.cli.power import from_discovery, from_pilot

    if out and pilot:
        raise Refusal("Give --pilot RUN to size the study from another run, or --out RUN to use its own.")
    study = _study(study_name)
    console.print(from_pilot(study, _run(pilot)) if pilot else from_discovery(study, _out(study, out)))


@app.command()
def status(
    run: Annotated[
        str | None, Argument(help="A run's folder, or its study.", show_default="all in runs/")
    ] = None,
    study: Annotated[str | None, Option(help="Also count changes to this study since the run.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. RUN then names its study.")] = None,
) -> None:
    """Show which stages are done, stale or next."""
    from mapdiff.cli.locate import RUNS
    from mapdiff.cli.status import status
    from mapdiff.record.run import LEDGER_FILE, Run

    if out:
        study = study or run
        run = str(out)
    folders = [_run(run)] if run else sorted(path.parent for path in RUNS.glob(f"*/{LEDGER_FILE}"))
    shown = [f"{folder}\n{status(Run(folder), _study(study) if study else None)}" for folder in folders]
    console.print("\n\n".join(shown) or f"There is no run in {RUNS}/. Start one with `mapdiff run`.")


@app.command()
def verify(
    run: Annotated[str, Argument(help="A run's folder, a site's record.zip, or the name of a study.")],
    roots: Annotated[Path | None, Option(help="Root certificates that you trust for timestamps.")] = None,
) -> None:
    """Check seals, order and artifacts, and recompute every verdict, offline."""
    from mapdiff.cli.verify import verify

    console.print("\n".join(verify(_run(run), roots)))


@app.command()
def report(
    run: RunName,
    link: Annotated[list[str] | None, Option(help="A link for a study's front page, as TEXT=URL.")] = None,
) -> None:
    """Verify a run and render its site, or render an exploration's page."""
    from mapdiff.cli.report import report
    from mapdiff.runner.stops import command

    page = report(_run(run), link or []).resolve().as_uri()
    console.print(f"Open {page}\nor serve it with `{command('serve', _run(run))}`.")


@app.command()
def publish(
    run: RunName,
    to: Annotated[Path | None, Option(help="A folder for the copy.")] = None,
    repo: Annotated[str | None, Option(help="A Hugging Face dataset for it, as owner/name.")] = None,
    public: Annotated[bool, Option("--public", help="The copy is for anyone to read.")] = False,
    no_states: Annotated[
        bool, Option("--no-states", help="Leave out the states, which can be rebuilt.")
    ] = False,
    no_weights: Annotated[
        bool, Option("--no-weights", help="Leave out the states, and the maps, SAEs and predictors too.")
    ] = False,
) -> None:
    """Copy a run's record to a folder or a private dataset repository, and verify the copy."""
    from mapdiff.cli.publish import to_folder, to_hub

    options = {"states": not no_states, "weights": not no_weights, "public": public}
    if to and not repo:
        console.print(to_folder(_run(run), to.expanduser(), **options))
    elif repo and not to:
        console.print(to_hub(_run(run), repo, **options))
    else:
        raise Refusal("Give either --to FOLDER or --repo OWNER/NAME.")


@app.command()
def serve(run: RunName, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve a run's site."""
    from mapdiff.report.serve import serve

    report(run)
    serve(_run(run), host, port)


@app.command()
def review(
    study_name: StudyName,
    run: RunFolder = None,
    codex: Annotated[bool, Option("--codex", help="Send the packet to Codex, read-only.")] = False,
    findings: Annotated[Path | None, Option("--import", help="Findings made elsewhere.")] = None,
    reviewer: Annotated[str | None, Option(help="Who made the imported findings.")] = None,
    waive: Annotated[str | None, Option(help="The reason for going without a review.")] = None,
) -> None:
    """Write a packet for a referee, and record a review or its waiver."""
    from mapdiff.cli.review import review

    study = _study(study_name)
    console.print(
        review(study, _out(study, run), codex=codex, findings=findings, reviewer=reviewer, waiver=waive)
    )


@app.command()
def validate_instrument(
    study_name: StudyName,
    data: Annotated[Path | None, Option(help="A local copy of the public labels.")] = None,
    out: Annotated[Path | None, Option(help="Where to write the record.")] = None,
    rows: Annotated[int | None, Option(min=200, help="The most answers from each source.")] = None,
) -> None:
    """Score the plan's instrument against public labels made by people."""
    from mapdiff.data.public import local_data
    from mapdiff.files import json_bytes, write_atomic
    from mapdiff.judges.validation import summary, validate
    from mapdiff.judges.validation_record import require_replaceable
    from mapdiff.runner.preflight import asks_for_cuda
    from mapdiff.runtime.cuda import choose_device

    study = _study(study_name)
    if study.plan.instrument is None:
        raise Refusal(f"{study.folder} has no [instrument] to validate. Add one to its plan.")
    if not study.plan.instrument.sources:
        raise Refusal("Public labels cannot validate a Python scorer. Use [labels], or declare it exact.")
    if study.plan.behavior:
        raise Refusal(f"Public labels are of agreement, not of {study.plan.behavior.name}. Use [labels].")
    if asks_for_cuda(study.plan) and study.plan.instrument.kind == "rubric":
        choose_device("cuda")
    require_replaceable(out := out or study.folder / "instrument-record.json")
    record = validate(
        study.plan.instrument, study.folder, study.folder / ".cache", data or local_data(), most=rows
    )
    write_atomic(out, json_bytes(record.model_dump(mode="json")))
    console.print(f"{summary(record)}\nWrote {out}. Name it as instrument.record in the plan.")


@app.command()
def score(
    study_name: StudyName,
    file: Annotated[
        Path, Argument(help="A table with prompt and answer, and what else the instrument needs.")
    ],
    out: Annotated[Path, Option(help="Where to write it with the scores.")],
) -> None:
    """Score your own examples with a study's instrument. It needs no seal."""
    from mapdiff.cli.score import score

    console.print(score(_study(study_name), file, out))


@labels.command("export")
def export_labels(
    run: RunName, file: Path, rows: Annotated[int, Option(help="How many answers.")] = 200
) -> None:
    """Write a blinded, shuffled sample of the answers as a spreadsheet."""
    from mapdiff.cli.labels import export_labels

    console.print(export_labels(_run(run), file, rows))


@labels.command("import")
def import_labels(run: RunName, file: Path) -> None:
    """Store a labelled sheet, and show agreement for each checkpoint."""
    from mapdiff.cli.labels import import_labels

    console.print(import_labels(_run(run), file))


def main() -> None:
    # Threads that spin while they wait make a run several times slower on a machine that is also busy.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show δ or κ
    try:
        app()
    except Refusal as refusal:
        sys.exit(f"mapdiff: {refusal}")
    except MemoryError:
        sys.exit("mapdiff: out of memory. Use fewer rows or a larger machine. Finished work is kept.")
    except RecursionError:
        sys.exit("mapdiff: an input is nested too deeply to be read. Check the files that the plan names.")
    except OSError as error:
        remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        sys.exit(f"mapdiff: {error}. {remedy}, then repeat the command: finished work is kept.")
