"""Public data files: downloaded once or read from a local folder, and verified by SHA-256."""

import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from mapdiff.errors import Refusal
from mapdiff.files import sha256, write_atomic

DATA_VARIABLE = "MAPDIFF_PUBLIC_DATA"


def local_data() -> Path | None:
    """The folder that `MAPDIFF_PUBLIC_DATA` names, which replaces downloads; None if it is unset."""
    return Path(local).expanduser() if (local := os.environ.get(DATA_VARIABLE)) else None


def public_file(url: str, pinned: str, folder: str, cache: Path, data: Path | None, option: str) -> bytes:
    """The bytes of `url`, from `data/folder` or cached in `cache/folder`. `option` names what sets `data`."""
    path = (data or cache) / folder / url.rpartition("/")[2]
    if path.is_file():
        content, origin = path.read_bytes(), str(path)
    elif data:
        raise Refusal(f"{path} is missing. Save {url} there, or leave out {option} to download it.")
    else:
        try:
            with urlopen(url, timeout=60) as response:
                content, origin = response.read(), url
        except (OSError, HTTPException) as error:
            raise Refusal(
                f"{url} could not be downloaded ({error}). Check the network, or save the file "
                f"under DIR/{folder}/ and name DIR with {option}."
            ) from error
    if sha256(content) != pinned:
        raise Refusal(
            f"{origin} is not the pinned file: its SHA-256 is {sha256(content)}, not {pinned}. "
            f"Put an unchanged copy of {url} at {path}."
        )
    if not path.is_file():
        write_atomic(path, content)
    return content
