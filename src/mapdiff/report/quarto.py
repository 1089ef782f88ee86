"""Finding and running Quarto."""

import shutil
import subprocess
import sys
from pathlib import Path

from mapdiff.errors import Refusal


def find() -> str:
    program = shutil.which("quarto") or shutil.which("quarto", path=Path(sys.executable).parent)
    if program is None:
        raise Refusal(
            "The report needs Quarto, and there is no `quarto` on the PATH or beside this Python. "
            "In a checkout, run `make setup`; elsewhere, run `pip install quarto-cli` or install it "
            "from https://quarto.org. Then run `mapdiff report` again."
        )
    return str(Path(program).absolute())


def render(program: str, project: Path) -> None:
    done = subprocess.run(
        [program, "render"], cwd=project, capture_output=True, encoding="utf-8", errors="replace"
    )
    if done.returncode or not (project / "_site" / "index.html").is_file():
        ending = "\n".join((done.stdout + done.stderr).strip().splitlines()[-15:])
        raise Refusal(f"Quarto could not render the report. Run `{program} check`. It said:\n{ending}")
