"""`mapdiff explore`."""

from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.explore import run
from mapdiff.explore.folder import FINDINGS, Folder
from mapdiff.explore.prompts import SHIPPED, read_prompts
from mapdiff.plan.schema import Checkpoints
from mapdiff.progress import console
from mapdiff.report.exploration import as_text, page
from mapdiff.runner.stops import command
from mapdiff.runtime.hub import named_source


def explore(
    pre: str, post: str, out: Path, prompts: Path | None, layer: int | None, max_tokens: int, dtype: Any
) -> None:
    folder = Folder(out.expanduser())
    rows = read_prompts((prompts or SHIPPED).expanduser())
    settings = Checkpoints(pre=named_source(pre), post=named_source(post), layer=0, dtype=dtype)
    run.explore(folder, settings, max_tokens, rows, layer)
    console.print(f"{as_text(folder)}\n\nWrote {out / FINDINGS}.")
    try:
        console.print(f"Open {page(folder).resolve().as_uri()} for more examples.")
    except Refusal as refusal:
        console.print(f"There is no page. {refusal}")
    console.print(f"To test a finding: {command('init', 'STUDY', '--from', out)}")
