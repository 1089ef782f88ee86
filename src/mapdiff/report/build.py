"""Building a run's site, when it is not already there."""

import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from mapdiff import shipped
from mapdiff.errors import Refusal
from mapdiff.files import digest, file_sha256, json_bytes
from mapdiff.report import quarto
from mapdiff.report.origin import corrections, origin
from mapdiff.report.results import Results, Unfinished
from mapdiff.store.run import CLAIMS, IMPORT_CHECKS, Run

SITE = "site"
STAMP = "build.json"


def build(run: Path) -> Path:
    """Render `run/site/index.html`."""
    record = Run(run)
    results = (Unfinished if record.has(IMPORT_CHECKS) and not record.has(CLAIMS) else Results)(record)
    beside = [origin(run), corrections(run), (run / "states").is_dir()]
    inputs = [record.ledger.head, beside, _hashes(shipped.folder("validation/results"))]
    return publish(run, inputs, partial(_render, results))


def publish(run: Path, inputs: object, render: Callable[[Path, Path], Path]) -> Path:
    """Make the site with `render(sources, project)`, unless it is current. A failure leaves the old one."""
    site, sources = run / SITE, shipped.folder("quarto_report")
    made_from = digest([inputs, _hashes(sources), _hashes(Path(__file__).parent, "*.py")])
    try:
        if not _is_current(site, made_from):
            # Rendered outside the run, where no other Quarto project or ignore file can reach it.
            with FileLock(run / ".report.lock"), tempfile.TemporaryDirectory(prefix="mapdiff-") as scratch:
                shutil.copyfile(sources / "_quarto.yml", Path(scratch, "_quarto.yml"))
                made = render(sources, Path(scratch))
                shutil.copytree(
                    sources / "assets", made / "assets", copy_function=shutil.copyfile, dirs_exist_ok=True
                )
                stamp = {"made_from": made_from, "files": _hashes(made)}
                (made / STAMP).write_bytes(json_bytes(stamp))
                _swap_in(made, site)
    except OSError as error:
        raise Refusal(f"{site} cannot be written ({error}). Check the folder's rights and space.") from None
    return site / "index.html"


def _hashes(folder: Path, pattern: str = "*") -> dict[str, str]:
    files = (path for path in sorted(folder.rglob(pattern)) if path.is_file() and path.name != STAMP)
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}


def _is_current(site: Path, made_from: str) -> bool:
    try:
        stamp = json.loads((site / STAMP).read_bytes())
    except (OSError, ValueError):
        return False
    return stamp == {"made_from": made_from, "files": _hashes(site)}


def _render(results: Unfinished, sources: Path, project: Path) -> Path:
    from mapdiff.report import figures, pages  # matplotlib is slow to import

    program, made = quarto.find(), project / "_site"
    drawn = figures.of(results) if isinstance(results, Results) else {}
    pages.write(results, drawn, sources, project)
    quarto.render(program, project)
    # Added after Quarto has run, so that it never takes a study's file for a source.
    figures.save(drawn, made / "figures")
    pages.write_data(results, made)
    return made


def _swap_in(made: Path, site: Path) -> None:
    new, old = site.with_name(".site-new"), site.with_name(".site-old")
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    shutil.copytree(made, new)
    if site.exists():
        site.rename(old)
    new.rename(site)
    shutil.rmtree(old, ignore_errors=True)
