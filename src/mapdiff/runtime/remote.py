"""Files in a hub repository at a pinned commit.

`huggingface_hub` downloads, checks, retries and caches them, and nothing here writes to its cache. Its
`snapshot_download` lists a whole repository, which may hold millions of files, so a folder is listed here
only when a glob needs it, and once: a commit never changes.
"""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from mapdiff.errors import Refusal
from mapdiff.files import digest, json_bytes, write_atomic
from mapdiff.plan.section import Stored

GLOB = re.compile(r"[*?\[]")
AT_ONCE = 8


def name_of(stored: Stored) -> str:
    return f"{stored.repo}/{stored.subfolder}" if stored.subfolder else stored.repo


def latest_revision(repo: str, branch: str | None = None, repo_type: str = "model") -> str:
    """The commit that a branch, tag or commit names. Without a network, the one last seen."""
    from huggingface_hub import resolve_revision

    with _asking(repo):
        return resolve_revision(repo, repo_type=repo_type, revision=branch).resolved


def cached(stored: Stored) -> Path:
    """The subfolder's path in the local Hugging Face cache."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with _asking(stored.repo):
        repo = repo_folder_name(repo_id=stored.repo, repo_type=stored.repo_type)
    if stored.revision is None:
        latest = latest_revision(stored.repo, repo_type=stored.repo_type)
        raise Refusal(
            f'{stored.repo} has no pinned revision. Add revision = "{latest}" (its latest) to the plan.'
        )
    root = Path(constants.HF_HUB_CACHE).expanduser()
    return root / repo / "snapshots" / stored.revision / (stored.subfolder or "")


def sizes(stored: Stored, names: Sequence[str]) -> dict[str, int]:
    """Size in bytes of each file matching `names` (paths or globs), without downloading."""
    plain = [name for name in names if not GLOB.search(name)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        named = dict(zip(plain, pool.map(partial(_size, stored), plain), strict=True))
    if missing := [name for name, size in named.items() if size is None]:
        raise Refusal(
            f"{_place(stored, '')} lacks {', '.join(missing)}. Correct the plan's paths or revision."
        )
    matches = (match for name in names if GLOB.search(name) for match in _matching(stored, name).items())
    return {name: size or 0 for name, size in (*named.items(), *matches)}


def subfolders(stored: Stored) -> list[str]:
    return [name for name, size in _listing(stored, "").items() if size is None]


def download(stored: Stored, names: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class Late(tqdm):
        """A progress bar that appears after 3 seconds, so small files show none."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 3})

    def get(name: str) -> None:
        try:
            with _asking(_place(stored, name)):
                hf_hub_download(filename=_path(stored, name), tqdm_class=Late, **_repository(stored))
        except RuntimeError as error:  # how the Xet client reports a failed transfer
            cause = str(error).strip().partition("\n")[0]
            raise Refusal(
                f"The download of {_place(stored, name)} failed ({cause}). Repeat the command, which keeps "
                "finished files. If it fails again, set HF_HUB_DISABLE_XET=1."
            ) from error

    folder = cached(stored)
    files = {file for name in names for file in (_matching(stored, name) if GLOB.search(name) else [name])}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(get, sorted(files)))
    return folder


def _size(stored: Stored, name: str) -> int | None:
    """A file's size in bytes, or None if the repository has no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if (path := cached(stored) / name).is_file():
        return path.stat().st_size
    with _asking(_place(stored, name)), suppress(RemoteEntryNotFoundError):
        url = hf_hub_url(filename=_path(stored, name), **_repository(stored))
        return get_hf_file_metadata(url, retry_on_errors=True).size or 0
    return None


def _matching(stored: Stored, pattern: str) -> dict[str, int]:
    *parents, last = pattern.split("/")
    folders = [""]
    for part in parents:
        folders = [
            f"{folder}{name}/"
            for folder in folders
            for name, size in (_listing(stored, folder) if GLOB.search(part) else {part: None}).items()
            if size is None and fnmatchcase(name, part)
        ]
    files = {
        folder + name: size
        for folder in folders
        for name, size in _listing(stored, folder).items()
        if size is not None and fnmatchcase(name, last)
    }
    if not files:
        raise Refusal(f"No file matches {_place(stored, pattern)}. Correct its subfolder or revision.")
    return files


def _listing(stored: Stored, folder: str) -> dict[str, int | None]:
    """List one folder, cached on disk: each file's size in bytes, and None for each subfolder."""
    from huggingface_hub import constants, list_repo_tree

    local = cached(stored) / folder
    path = _path(stored, folder)
    kept = Path(constants.HF_ASSETS_CACHE) / "mapdiff" / f"{digest([_repository(stored), path])}.json"
    if kept.is_file():
        return json.loads(kept.read_bytes())
    with _asking(_place(stored, folder)):
        if (failure := _connection_failure(stored)) and local.is_dir():  # another program filled the cache
            return {
                entry.name: entry.stat().st_size if entry.is_file() else None for entry in local.iterdir()
            }
        if failure:
            raise failure
        entries = list(list_repo_tree(path_in_repo=None if path == "." else path, **_repository(stored)))
    listing = {PurePosixPath(entry.path).name: getattr(entry, "size", None) for entry in entries}
    write_atomic(kept, json_bytes(listing))
    return listing


def _connection_failure(stored: Stored) -> Exception | None:
    """Why the hub cannot be reached, if it cannot. This fails at once, where a listing keeps trying."""
    from huggingface_hub import constants, repo_info
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    fields: Any = ["sha"]  # by default the reply also names every file
    try:
        with suppress(HfHubHTTPError):
            repo_info(**_repository(stored), expand=fields, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (httpx.TransportError, OfflineModeIsEnabled) as error:
        return error
    return None


def _repository(stored: Stored) -> dict[str, Any]:
    return {"repo_id": stored.repo, "repo_type": stored.repo_type, "revision": stored.revision}


def _path(stored: Stored, name: str) -> str:
    return str(PurePosixPath(stored.subfolder or "", name))


def _place(stored: Stored, name: str) -> str:
    return f"{PurePosixPath(name_of(stored), name)} at revision {stored.revision}"


def _root(error: BaseException | None) -> BaseException | None:
    """huggingface_hub reports a failed download as a connection error; its cause has the real reply."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error


def _asking(what: str) -> AbstractContextManager[None]:
    return refusing(
        f"{what} is not a local folder or file, and the Hugging Face hub did not serve it",
        "Check its name and revision and the network; for a private or gated one, run `hf auth login`.",
    )


@contextmanager
def refusing(failure: str, remedy: str) -> Iterator[None]:
    """Turn hub and network errors into refusals. Local disk errors pass through."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, RevisionResolutionError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, ValueError, httpx.HTTPError, EntryNotFoundError, RevisionResolutionError) as error:
        disks_fault = getattr(error, "errno", None) and not isinstance(error, ConnectionError)
        if disks_fault or isinstance(error, Refusal):
            raise
        if isinstance(root := _root(error), HfHubHTTPError):
            reply = root.response
            cause = f"HTTP {reply.status_code}, {reply.headers.get('X-Error-Message', reply.reason_phrase)}"
        else:
            cause = str(root).strip().partition("\n")[0]
        raise Refusal(f"{failure} ({cause}). {remedy}") from error
