"""Hashes and atomic writes."""

import hashlib
import json
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from mapdiff.errors import Refusal

GIT_ATTRIBUTES = ".gitattributes"
TEXT = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".jinja", ".tiktoken", ".py")


def sha256(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_sha256(path: Path, sealed: Container[str] = ()) -> str:
    """The hash of a user's file, with LF line endings if it is text, since git may convert those.

    mapdiff 0.1.0 hashed the exact bytes, so such a hash stands if it is among those `sealed`.
    """
    exact = file_sha256(path)
    if path.suffix.lower() not in TEXT or exact in sealed:
        return exact
    return sha256(path.read_bytes().replace(b"\r\n", b"\n"))


def keep_line_endings(folder: Path) -> None:
    """Tell git not to convert the files in `folder`, whose bytes are hashed."""
    if not (folder / GIT_ATTRIBUTES).exists():
        write_atomic(
            folder / GIT_ATTRIBUTES, b"# Seals hash these files, so their line endings must stay.\n* -text\n"
        )


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{path} cannot be read as JSON ({error}). Download or copy it again.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} holds no JSON object. Download or copy it again.")
    return content


def digest(value: Any) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def write_atomic(path: Path, data: bytes) -> None:
    """After a crash, `path` holds either what it held before or all of `data`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
