"""An exploration's page: one file, which holds its style, its script and every answer."""

from functools import partial
from pathlib import Path

from markupsafe import Markup

from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.folder import Folder
from mapdiff.explore.whole import SHOWN
from mapdiff.files import write_atomic
from mapdiff.report import build, text
from mapdiff.report.explored import Explored
from mapdiff.report.templates import environment

TEMPLATE = "exploration.html"


def page(folder: Folder) -> Path:
    """Write `site/index.html`, and return it. It needs no Quarto."""
    return build.write_site(folder.path, partial(_render, Account.of(folder)), with_assets=False)


def _render(account: Account, sources: Path, project: Path) -> Path:
    assets = {name: (sources / "assets" / name).read_text("utf-8") for name in ("report.css", "browse.js")}
    html = (
        environment(sources)
        .get_template(TEMPLATE)
        .render(
            account=account,
            record=account.record,
            explored=Explored(account),
            files=files,
            shown_whole=SHOWN,
            percent=text.percent,
            assets={name: Markup(content) for name, content in assets.items()},
        )
    )
    write_atomic(project / "_site" / "index.html", html.encode())
    return project / "_site"
