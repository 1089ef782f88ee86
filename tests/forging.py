"""A forger who rewrites a run's ledger to match the changed files."""

from mapdiff.files import file_sha256
from mapdiff.record.ledger import Ledger
from mapdiff.record.run import Run


def rechain(run, entries):
    """Write these entries as a ledger whose chain is whole."""
    (run / "ledger.jsonl").unlink()
    ledger, lines = Ledger(run / "ledger.jsonl"), []
    for entry in entries:
        entry = entry.model_copy(update={"previous": ledger.head})
        ledger.entries.append(entry.model_copy(update={"hash": entry.own_hash()}))
        lines.append(ledger.entries[-1].model_dump_json() + "\n")
    (run / "ledger.jsonl").write_text("".join(lines))


def forge(run, name, content):
    """Replace a file, and its hash wherever the ledger has it."""
    entries = Run(run).ledger.entries
    # Two tables may have the same bytes, so a table's hash is told by its name. A seal's is unique.
    key = "" if name.startswith("seals/") else f'"{name}":'
    old = f'{key}"{file_sha256(run / name)}"'
    (run / name).write_bytes(content)
    new = f'{key}"{file_sha256(run / name)}"'
    rechain(run, [entry.model_validate_json(entry.model_dump_json().replace(old, new)) for entry in entries])
