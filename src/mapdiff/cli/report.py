"""`mapdiff report`."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from mapdiff.cli.verify import verify_folder
from mapdiff.errors import Refusal
from mapdiff.explore.folder import Folder
from mapdiff.legacy import OldRun, open_record
from mapdiff.report import archive, build, exploration_page


def report(folder: Path, links: Sequence[str] = ()) -> Path:
    """The front page of a run, which must verify, or of an exploration."""
    urls = dict(map(_link, links))
    if Folder(folder).exists:
        _refuse_links(urls, "An exploration's page")
        return exploration_page.page(Folder(folder))
    verify_folder(folder)
    if isinstance(run := open_record(folder), OldRun):
        _refuse_links(urls, "The archive page of an older record")
        return archive.page(run)
    return build.build(folder, urls)


def _link(given: str) -> tuple[str, str]:
    text, _, url = (part.strip() for part in given.partition("="))
    if not (text and url and urlsplit(url).scheme in ("", "http", "https")):
        raise Refusal(f"--link {given!r} is not TEXT=URL, with a relative, http or https URL.")
    return text, url


def _refuse_links(urls: dict[str, str], page: str) -> None:
    if urls:
        raise Refusal(f"{page} takes no links. Leave --link out.")
