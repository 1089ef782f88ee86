"""The commit that this mapdiff was made from, which every seal names so that one can return to it."""

import shutil
import subprocess
from pathlib import Path

PACKAGE = Path(__file__).parent
IN_WHEEL = "_shipped/commit.txt"  # the wheel's build hook writes it


def source_commit() -> str | None:
    """The commit, with "-dirty" if the source has other changes. None if the source came without git."""
    if (PACKAGE / IN_WHEEL).is_file():
        return (PACKAGE / IN_WHEEL).read_text()
    if not ((PACKAGE.parents[1] / ".git").exists() and shutil.which("git")):
        return None
    commit = _git("rev-parse", "--verify", "HEAD")
    if commit and _git("status", "--porcelain", "."):
        return f"{commit}-dirty"
    return commit or None


def _git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=PACKAGE, capture_output=True, text=True).stdout.strip()
