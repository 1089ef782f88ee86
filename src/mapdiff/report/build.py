"""Rendering a site, and putting it in place."""

import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from mapdiff import shipped
from mapdiff.errors import Refusal
from mapdiff.files import json_bytes, read_json_object
from mapdiff.record.run import CLAIMS, IMPORT_CHECKS, Run
from mapdiff.report import quarto
from mapdiff.report.results import Results, Unfinished

SITE = "site"
MANIFEST = "build.json"  # lists the files that mapdiff wrote, which it may replace

Render = Callable[[Path, Path], Path]  # from the templates' folder and a Quarto project, to the site


def build(folder: Path, links: Mapping[str, str] | None = None) -> Path:
    """Render a run's site, and return its front page, which has the `links` from texts to URLs."""
    run = Run(folder)
    only_imported = run.has(IMPORT_CHECKS) and not run.has(CLAIMS)
    results = Unfinished(run) if only_imported else Results(run)
    return write_site(folder, partial(_render, results, links or {}))


def write_site(folder: Path, render: Render, *, with_assets: bool = True) -> Path:
    """Make `folder/site`, and return its front page. A failure leaves the old site."""
    site = folder / SITE
    sources = shipped.folder("quarto_report")
    try:
        # Rendered outside the run, where no other Quarto project or ignore file can reach it.
        with FileLock(folder / ".report.lock"), TemporaryDirectory(prefix="mapdiff-") as project:
            shutil.copyfile(sources / "_quarto.yml", Path(project, "_quarto.yml"))
            rendered = render(sources, Path(project))
            if with_assets:
                shutil.copytree(sources / "assets", rendered / "assets", copy_function=shutil.copyfile)
            (rendered / MANIFEST).write_bytes(json_bytes({"files": _files_in(rendered)}))
            _swap_in(rendered, site)
    except OSError as error:
        raise Refusal(f"{site} cannot be written ({error}). Check the folder's rights and space.") from None
    return site / "index.html"


def _render(results: Unfinished, links: Mapping[str, str], sources: Path, project: Path) -> Path:
    from mapdiff.report import figures, pages  # matplotlib is slow to import

    program = quarto.find()
    rendered = project / "_site"
    drawn = figures.of(results) if isinstance(results, Results) else {}
    pages.write(results, drawn, sources, project, links)
    quarto.render(program, project)
    # Added after Quarto has run, so that it never takes a study's file for a source.
    figures.save(drawn, rendered / "figures")
    pages.write_data(results, rendered)
    return rendered


def _files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() or path.is_symlink())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _written_before(site: Path) -> set[str]:
    if not (site / MANIFEST).is_file():
        return set()
    listed = read_json_object(site / MANIFEST).get("files")
    return {MANIFEST, *listed} if isinstance(listed, list | dict) and "index.html" in listed else set()


def _with_folders(files: set[str]) -> set[Path]:
    return {path for name in files for path in (Path(name), *Path(name).parents)}


def _swap_in(rendered: Path, site: Path) -> None:
    """Replace the files that mapdiff wrote, and keep the user's, such as a CNAME."""
    written = _written_before(site)
    users_files = set(_files_in(site)) - written
    if in_the_way := sorted(name for name in users_files if os.path.lexists(rendered / name)):
        raise Refusal(f"mapdiff did not write {site / in_the_way[0]}, and would overwrite it. Move it away.")

    replaced = _with_folders(written) - _with_folders(users_files)

    def written_in(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).relative_to(site) in replaced]

    with TemporaryDirectory(prefix=".site-", dir=site.parent) as staging:
        new_site = shutil.copytree(rendered, Path(staging, "new"))
        if site.exists():
            shutil.copytree(site, new_site, symlinks=True, ignore=written_in, dirs_exist_ok=True)
            site.rename(Path(staging, "old"))
        new_site.rename(site)
