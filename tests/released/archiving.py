"""Steps that every release's archive is made with."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from studies import edit_plan, mapdiff

STATES = {"sealed": None, "frozen": "freeze", "finished": "claims"}


def advance(draft: Path, states: dict = STATES) -> None:
    for name, until in states.items():
        study = shutil.copytree(draft, draft.with_name(name))
        mapdiff("lock", study)
        if until:
            mapdiff("run", study, "--out", f"{study}-run", "--until", until)
    shutil.rmtree(draft)


def with_supplied_saes(study_in: Callable[[Path], Path], folder: Path) -> Path:
    """Training the SAEs in a test would amplify the rounding of another processor."""
    folder.mkdir()
    with TemporaryDirectory() as other:
        trained = study_in(Path(other))
        mapdiff("lock", trained)
        mapdiff("run", trained, "--out", Path(other, "run"), "--until", "answer-sae")
        shutil.copytree(Path(other, "run/saes"), folder / "saes")
    draft = study_in(folder)
    edit_plan(draft, saes={kind: f"../saes/{kind}" for kind in ("context", "answer")})
    return draft


def add_exploration(folder: Path) -> None:
    from studies import explore, rule_inputs  # release 0.1.0's tests lack them

    folder.mkdir()
    explore(rule_inputs(folder, dose=8000))
    for derived in ("site", "cache"):
        shutil.rmtree(folder / "found" / derived)


def pack(root: Path, name: str) -> None:
    for path in [*root.rglob("*.lock"), *root.rglob(".cache"), *root.rglob(".work")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.make_archive(str(Path(__file__).with_name(name)), "xztar", root)
