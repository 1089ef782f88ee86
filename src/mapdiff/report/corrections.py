"""Corrections to a sealed record. They are in no ledger, since a sealed record is never edited."""

import re
from pathlib import Path

from mapdiff.errors import Refusal

CORRECTIONS_FILE = "corrections.txt"


def corrections(run: Path) -> list[str]:
    """The paragraphs that came with the record, then any others in `RUN.corrections.txt` beside it."""
    folder = run.resolve()
    carried = paragraphs(folder / CORRECTIONS_FILE)
    beside = paragraphs(folder.parent / f"{folder.name}.{CORRECTIONS_FILE}")
    return list(dict.fromkeys([*carried, *beside]))


def paragraphs(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig") if path.is_file() else ""
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8. Save it as UTF-8.") from None
    return [" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip()]


def carried_file(run: Path, existing: Path | None = None) -> dict[str, bytes]:
    """The corrections file for a copy of `run`, by its name, or nothing if there is none to add.

    The copy's `existing` file is only ever appended to, so that no published correction is withdrawn.
    """
    published = paragraphs(existing) if existing else []
    added = [paragraph for paragraph in corrections(run) if paragraph not in published]
    if not added:
        return {}
    kept = existing.read_bytes() + b"\n\n" if existing and published else b""
    return {CORRECTIONS_FILE: kept + "\n\n".join(added).encode() + b"\n"}
