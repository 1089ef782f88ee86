"""`mapdiff report`."""

from pathlib import Path

from mapdiff.cli.verify import verify_folder
from mapdiff.explore.folder import Folder
from mapdiff.legacy import OldRun, open_record
from mapdiff.report import archive, build, exploration_page


def report(folder: Path) -> Path:
    """The front page of a run, which must verify, or of an exploration."""
    if Folder(folder).exists:
        return exploration_page.page(Folder(folder))
    verify_folder(folder)
    run = open_record(folder)
    return archive.page(run) if isinstance(run, OldRun) else build.build(folder)
