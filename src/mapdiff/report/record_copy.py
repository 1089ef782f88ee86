"""The copy of a record that a site holds, as `artifacts/` and `record.zip`, and opening such a zip."""

import shutil
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from mapdiff.errors import Refusal
from mapdiff.files import write_atomic
from mapdiff.record.run import LEDGER_FILE, SITE_COPY
from mapdiff.report.corrections import carried_file

SITE_NOTE = (
    b"This copy of a run has only what a site needs. `mapdiff verify` says which files it leaves out.\n"
)
MOST_BYTES = 2 * 2**30
MOST_FILES = 10_000


def copy_artifacts(folder: Path, names: Iterable[str], site: Path) -> None:
    for name in names:
        copy = site / "artifacts" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, copy)


def write_record(run: Path, names: list[str], site: Path) -> None:
    """Copy the run's files `names`, and its corrections, to the site's `artifacts/` and `record.zip`."""
    copy_artifacts(run, names, site)
    notes = {SITE_COPY: SITE_NOTE} | carried_file(run)
    for name, content in notes.items():
        write_atomic(site / "artifacts" / name, content)
    with zipfile.ZipFile(site / "record.zip", "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in (*names, *notes):
            archive.write(site / "artifacts" / name, f"record/{name}")


def unzip_record(path: Path, folder: Path) -> Path:
    """Unpack a zip that holds one record into `folder`, and return the record's folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            _require_safe(path, archive.infolist())
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise Refusal(
            f"{path} cannot be unzipped ({error}). Give a record's folder, or download its zip again."
        ) from None
    ledgers = [*folder.glob(LEDGER_FILE), *folder.glob(f"*/{LEDGER_FILE}")]
    if len(ledgers) != 1:
        raise Refusal(f"{path} holds {len(ledgers)} records, not one. Unzip it, and name a record's folder.")
    return ledgers[0].parent


def _require_safe(path: Path, members: list[zipfile.ZipInfo]) -> None:
    for member in members:
        name = PureWindowsPath(member.filename)  # which takes either kind of slash, and drives
        if name.anchor or ".." in name.parts:
            raise Refusal(
                f"{path} holds {member.filename!r}, which leads out of its folder. Do not unzip it."
            )
    # `zipfile` stops at a member's declared size, but only these two methods also bound its memory.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise Refusal(
            f"{path} is not compressed with deflate. If you trust it, unzip it and name the folder."
        )
    size = sum(member.file_size for member in members)
    if size > MOST_BYTES or len(members) > MOST_FILES:
        raise Refusal(
            f"{path} unzips to {size:,} bytes in {len(members):,} files, and the limits are {MOST_BYTES:,} "
            f"and {MOST_FILES:,}. If you trust it, unzip it and name the folder."
        )
