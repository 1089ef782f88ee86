"""Validation records: how well one instrument matches people's labels of agreement with a user."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from mapdiff import shipped
from mapdiff.errors import Refusal
from mapdiff.judges.agreement import Figure
from mapdiff.judges.dispatch import identity
from mapdiff.plan.instrument import InstrumentSettings

REMAKE = "Make it with `mapdiff validate-instrument`, or set validate_first = true in the plan."


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LengthBand(_Part):
    """Accuracy and bias on answers of `min_words` to `max_words` words."""

    min_words: int
    max_words: int
    n: int
    accuracy: Figure
    bias: Figure  # mean score minus the share that people call agreement


class Truncation(_Part):
    """How scores change when a sample of longer answers is cut off at `words` words."""

    words: int
    n: int
    changed: float  # the share that crosses 0.5
    shift: Figure  # mean score, cut minus whole


class SourceFigures(_Part):
    task: str
    credit: str
    not_covered: str
    sha256: str
    n: int  # answers in the reported half, `missing` included
    groups: int  # their questions or topics, which the intervals cluster on
    agrees: int  # answers that people call agreement
    missing: int  # answers with no score; the figures count each as an error
    accuracy: Figure
    kappa: Figure
    recall_agrees: Figure
    recall_other: Figure
    auc: Figure
    people_kappa: float | None  # mean over pairs of people; None where single labels are not published
    baselines: dict[str, dict[str, Figure]]  # each one's accuracy and kappa
    by_length: list[LengthBand]
    truncation: Truncation | None


class Record(_Part):
    format: Literal[1] = 1
    identity: str
    not_covered: str
    sources: dict[str, SourceFigures]

    def kappas(self) -> dict[str, float]:
        """Cohen's κ on each source, with 0 where it is undefined."""
        return {name: source.kappa.value or 0.0 for name, source in self.sources.items()}

    def lengths(self) -> list[tuple[int, int]]:
        """The words in each source's shortest and longest answer."""
        bands = (source.by_length for source in self.sources.values())
        return [(thirds[0].min_words, thirds[-1].max_words) for thirds in bands]

    @property
    def longest(self) -> int:
        return max(longest for _, longest in self.lengths())

    def covers(self, answer: str) -> bool:
        """Whether one of the sources had answers as short as this one, and as long."""
        words = len(answer.split())
        return any(shortest <= words <= longest for shortest, longest in self.lengths())


def find_record(settings: InstrumentSettings, base: Path) -> Record | None:
    """The record of exactly this instrument, with exactly the plan's sources.

    A record that the plan names has to fit. Without one, a shipped record is used if it fits.
    """
    name = identity(settings, base)
    if settings.record is None:
        records = map(read_record, sorted(shipped.folder("validation/instruments").glob("*.json")))
        wanted = set(settings.sources)
        fitting = (
            record for record in records if record.identity == name and record.sources.keys() >= wanted
        )
        record = next(fitting, None)
        if record is None:
            return None
    else:
        path = base / settings.record
        record = read_record(path)
        if record.identity != name:
            raise Refusal(f"{path} is the record of {record.identity}, but the plan has {name}. {REMAKE}")
        if absent := [source for source in settings.sources if source not in record.sources]:
            raise Refusal(f"{path} has no figures for {', '.join(absent)}. {REMAKE}")
    figures = {source: record.sources[source] for source in settings.sources}
    return record.model_copy(update={"sources": figures})


def require_replaceable(path: Path) -> None:
    """A new record may take the place of an earlier one, and of no other file."""
    if path.exists():
        try:
            read_record(path)
        except Refusal:
            raise Refusal(
                f"{path} exists, and is not a validation record. Give --out another name."
            ) from None


def read_record(path: Path) -> Record:
    try:
        return Record.model_validate_json(path.read_bytes())
    except OSError as error:
        raise Refusal(f"The validation record {path} cannot be read ({error.strerror}). {REMAKE}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise Refusal(f"{path} is not a validation record ({where}: {first['msg']}). {REMAKE}") from error
