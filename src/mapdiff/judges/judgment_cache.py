"""A disk cache of judgments, keyed by instrument identity and exchange."""

import json
from dataclasses import asdict
from pathlib import Path

from mapdiff.errors import Refusal
from mapdiff.files import digest, json_bytes, sha256, write_atomic
from mapdiff.judges.interface import Exchange, Failure, Judgment


class Cache:
    """One instrument's judgments. Each batch has its own file, so concurrent writers need no lock."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._folder = folder / sha256(identity)[:16]
        self._judgments: dict[str, Judgment] = {}
        for path in sorted(self._folder.glob("*.json")):
            try:
                self._judgments |= {
                    key: Judgment(**row) for key, row in json.loads(path.read_bytes()).items()
                }
            except (ValueError, TypeError, AttributeError) as error:
                raise Refusal(f"{path} is damaged. Delete it, and its answers are judged again.") from error

    def __contains__(self, exchange: Exchange) -> bool:
        return _key(exchange) in self._judgments

    def __getitem__(self, exchange: Exchange) -> Judgment:
        return self._judgments[_key(exchange)]

    def save(self, judged: dict[Exchange, Judgment]) -> None:
        """A failure is kept in memory alone, so that the next command tries that exchange again."""
        batch = {_key(exchange): judgment for exchange, judgment in judged.items()}
        rows = {key: asdict(judgment) for key, judgment in batch.items() if not isinstance(judgment, Failure)}
        if rows:
            write_atomic(self._folder / f"{digest(sorted(rows))[:32]}.json", json_bytes(rows))
        self._judgments.update(batch)


def _key(exchange: Exchange) -> str:
    return digest(asdict(exchange))
