"""`mapdiff report`."""

from pathlib import Path

from mapdiff.commands.verify import verify
from mapdiff.exploration.folder import Folder
from mapdiff.report import build, exploration


def report(folder: Path) -> Path:
    """The front page of a run, which must verify, or of an exploration."""
    if Folder(folder).exists:
        return exploration.page(Folder(folder))
    verify(folder)
    return build.build(folder)
