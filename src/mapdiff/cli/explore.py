"""`mapdiff explore`."""

import shlex
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mapdiff.errors import Refusal, naming_options
from mapdiff.explore import run
from mapdiff.explore.account import Account
from mapdiff.explore.behaviors import OwnScorer
from mapdiff.explore.folder import FINDINGS, Folder
from mapdiff.explore.prompts import SHIPPED, read_prompts
from mapdiff.plan.formats import from_option
from mapdiff.plan.schema import Checkpoints
from mapdiff.progress import console
from mapdiff.report.exploration import Screen
from mapdiff.report.exploration_page import page
from mapdiff.runtime.cuda import usual_dtype
from mapdiff.runtime.hub import named_source

PATHS = ("pre", "post", "out", "prompts", "scorer")


class Request(NamedTuple):
    """The command's options."""

    pre: str
    post: str
    out: Path
    prompts: Path | None = None
    layer: int | None = None
    max_tokens: int = run.Options.max_tokens
    template: str | None = None
    system: str | None = None
    scorer: str | None = None
    device: Any = "auto"
    dtype: Any = None
    batch_size: int | None = None
    plain: bool = False

    @property
    def command(self) -> str:
        """It is stored and shared, so an absolute path is cut to its last part."""
        words = ["mapdiff", "explore"]
        for name, value in self._asdict().items():
            if name in self._field_defaults and value == self._field_defaults[name]:
                continue
            words.append(f"--{name.replace('_', '-')}")
            if name in PATHS and PurePath(value).is_absolute():
                words.append(PurePath(value).name)
            elif value is not True:
                words.append(str(value))
        return shlex.join(words)


@naming_options()
def explore(request: Request) -> None:
    folder = Folder(request.out.expanduser())
    template = from_option(request.template)
    prompts = read_prompts((request.prompts or SHIPPED).expanduser(), template)
    options = run.Options(
        max_tokens=request.max_tokens,
        layer=request.layer,
        scorer=OwnScorer.named(request.scorer, Path()) if request.scorer else None,
        batch_size=request.batch_size,
        plain=request.plain,
        command=request.command,
    )
    settings = Checkpoints(
        pre=named_source(request.pre),
        post=named_source(request.post),
        layer=0,
        template=template,
        system=request.system,
        device=request.device,
        dtype=request.dtype or usual_dtype(request.device),
    )
    screen = Screen()
    run.explore(folder, settings, prompts, options, screen.show)
    screen.show(Account.of(folder))
    console.print(f"\nWrote {request.out / FINDINGS}.")
    try:
        console.print(f"Open {page(folder).resolve().as_uri()} for every answer.")
    except Refusal as refusal:
        console.print(f"There is no page. {refusal}")
