"""Public data files: downloaded once or read from a local folder, and verified by SHA-256."""

import io
import os
import tarfile
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from mapdiff.errors import Refusal
from mapdiff.files import sha256, write_atomic

DATA_VARIABLE = "MAPDIFF_PUBLIC_DATA"


def local_data() -> Path | None:
    """The folder that `MAPDIFF_PUBLIC_DATA` names, which replaces downloads; None if it is unset."""
    return Path(local).expanduser() if (local := os.environ.get(DATA_VARIABLE)) else None


def public_file(
    url: str,
    pinned: str,
    folder: str,
    cache: Path,
    data: Path | None,
    option: str,
    mirrors: Sequence[str] = (),
) -> bytes:
    """The bytes of `url`, from `data/folder` or cached in `cache/folder`. `option` names what sets `data`.

    `ARCHIVE#NAME` is a file in a tar archive. `mirrors` are tried if `url` does not give the pinned bytes.
    """
    path = (data or cache) / folder / url.rpartition("/")[2]
    faults = []
    remedy = f"Put an unchanged copy of {url} at {path}."
    if path.is_file():
        if sha256(content := path.read_bytes()) != pinned:
            raise Refusal(f"{_not_pinned(path, content, pinned)} {remedy}")
        return content
    if data:
        raise Refusal(f"{path} is missing. Save {url} there, or leave out {option} to download it.")
    for source in (url, *mirrors):
        try:
            content = _download(source)
        except (OSError, HTTPException, tarfile.TarError, KeyError) as error:
            faults.append(f"{source} could not be downloaded ({error}).")
            remedy = f"Check the network, or save the file under DIR/{folder}/ and name DIR with {option}."
            continue
        if sha256(content) == pinned:
            write_atomic(path, content)
            return content
        faults.append(_not_pinned(source, content, pinned))
    raise Refusal(" ".join([*faults, remedy]))


def _not_pinned(origin: object, content: bytes, pinned: str) -> str:
    return f"{origin} is not the pinned file: its SHA-256 is {sha256(content)}, not {pinned}."


def _download(url: str) -> bytes:
    address, _, member = url.partition("#")
    with urlopen(address, timeout=60) as response:
        content = response.read()
    if not member:
        return content
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        file = archive.extractfile(member)
        return file.read() if file else b""
