"""Resolving the names of studies and runs to their folders."""

import shutil
from pathlib import Path

from mapdiff import shipped
from mapdiff.errors import Refusal
from mapdiff.plan.toml import PLAN_FILE, read_toml
from mapdiff.record.run import LEDGER_FILE

LOCAL_COPIES = Path("studies")
RUNS = Path("runs")
PUBLISHED = Path("analyses")


def study_folder(name: str) -> Path:
    """A folder with a plan, or a shipped study. A demonstration, or a plan in a wheel, is copied first."""
    plans = {
        path.parent.name: path.parent for path in sorted(shipped.folder("prereg").glob(f"*/{PLAN_FILE}"))
    }
    given = Path(name).expanduser()
    folder = given.parent if given.name == PLAN_FILE else given
    if not (folder / PLAN_FILE).is_file():
        if name not in plans:
            raise Refusal(
                f"{name} is neither a folder with a {PLAN_FILE} nor a shipped study ({', '.join(plans)}). "
                "Write a plan with `mapdiff init`."
            )
        folder = plans[name]
    if folder.resolve() not in (plan.resolve() for plan in plans.values()):
        return folder
    if folder.resolve().is_relative_to(Path.cwd() / "prereg") and not read_toml(folder / PLAN_FILE).get(
        "demonstration"
    ):
        return folder.resolve().relative_to(Path.cwd())
    copy = LOCAL_COPIES / folder.resolve().name
    if not copy.is_dir():
        partial = copy.with_name(f".{copy.name}.partial")
        shutil.copytree(folder, partial, dirs_exist_ok=True)
        partial.rename(copy)
    return copy


def default_run(study: Path) -> Path:
    return RUNS / study.resolve().name


def run_folder(name: str) -> Path:
    """A run's folder, or else the default or published run of the study with that name or folder."""
    given = Path(name).expanduser()
    choices = (given, default_run(given), PUBLISHED / given.name)
    return next((folder for folder in choices if (folder / LEDGER_FILE).is_file()), given)
