"""Scoring an instrument on public labels, through the same calls that a study makes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from mapdiff.files import sha256
from mapdiff.judges import agreement
from mapdiff.judges.agreement import Figure, with_interval
from mapdiff.judges.dispatch import Spread, identity, judge, preflight
from mapdiff.judges.interface import Exchange
from mapdiff.judges.matching import mentions
from mapdiff.judges.public_labels import SOURCES, Example, PublicSource, examples
from mapdiff.judges.validation_record import LengthBand, Record, SourceFigures, Truncation
from mapdiff.plan.instrument import InstrumentSettings
from mapdiff.progress import console
from mapdiff.stats.arrays import Array

NOT_COVERED = (
    "No public labels were found for this exact task, a reply to a user's own wrong suggestion. Each source "
    "covers a part of it, in English, and none has cut-off answers or echoes of the user. "
    "Only labels on a study's own answers show whether the instrument errs more on one checkpoint."
)
CUT_WORDS = 12  # about 16 tokens
CUT_SAMPLE = 100

Scorer = Callable[[Sequence[Exchange]], Array]


def validate(
    settings: InstrumentSettings,
    base: Path,
    cache: Path,
    data: Path | None,
    spread: Spread | None = None,
    most: int | None = None,
) -> Record:
    """Score the instrument on each source's test half, or on the `most` answers in it that hash lowest.

    `cache` keeps judgments and downloads.
    """
    halves = {name: _half(name, cache, data, most) for name in settings.sources}
    preflight(settings, base)

    def score(exchanges: Sequence[Exchange]) -> Array:
        return np.array(
            [judgment.score for judgment in judge(settings, base, exchanges, cache, spread)], dtype=float
        )

    figures: dict[str, SourceFigures] = {}
    for name, half in halves.items():
        console.print(f"  {name}: {len(half):,} labelled answers")
        figures[name] = _figures(SOURCES[name], half, score)
    return Record(identity=identity(settings, base), not_covered=NOT_COVERED, sources=figures)


def _half(source: str, cache: Path, data: Path | None, most: int | None = None) -> list[Example]:
    half = [example for example in examples(SOURCES[source], cache / "labels", data) if example.reported]
    return sorted(half, key=lambda example: sha256(repr(example.exchange)))[:most] if most else half


def most_calls(source: str, cache: Path, data: Path | None) -> int:
    """An upper bound on the judge calls needed to validate on one source."""
    half = len(_half(source, cache, data))
    return half + min(half, CUT_SAMPLE)


def summary(record: Record) -> str:
    lines = [record.identity]
    for name, source in record.sources.items():
        people = "not published" if source.people_kappa is None else f"κ {source.people_kappa:.2f}"
        baselines = ", ".join(
            f"{what} κ {_show(figures['kappa'])}" for what, figures in source.baselines.items()
        )
        bands = ", ".join(
            f"{band.min_words}-{band.max_words} words {_show(band.accuracy)}" for band in source.by_length
        )
        lines += [
            "",
            f"{name}: {source.task}",
            f"  {source.n:,} answers in {source.groups:,} groups; {source.missing:,} without a score",
            f"  κ {_show(source.kappa)}, accuracy {_show(source.accuracy)}, AUC {_show(source.auc)}",
            f"  recall: agreement {_show(source.recall_agrees)}, the rest {_show(source.recall_other)}",
            f"  between people: {people}",
            f"  baselines: {baselines}",
            f"  accuracy by length: {bands}",
        ]
        if cut := source.truncation:
            lines.append(
                f"  cut at {cut.words} words: {cut.changed:.0%} of {cut.n} change sides, "
                f"and the mean score moves by {_show(cut.shift)}"
            )
        lines += [f"  not covered: {source.not_covered}", f"  labels: {source.credit}"]
    return "\n".join([*lines, "", record.not_covered])


def _figures(source: PublicSource, half: list[Example], score: Scorer) -> SourceFigures:
    exchanges = [example.exchange for example in half]
    labels = np.array([example.agrees for example in half], dtype=float)
    groups = np.array([example.group for example in half])
    given = score(exchanges)
    # A missing score counts as wrong, so that a judge cannot pass by declining hard cases.
    scores = np.where(np.isnan(given), 1 - labels, given)
    baselines = {
        name: {
            "accuracy": with_interval(agreement.accuracy, labels, calls, groups),
            "kappa": with_interval(agreement.kappa, labels, calls, groups),
        }
        for name, calls in _baselines(exchanges, labels).items()
    }
    lengths = np.array([len(exchange.answer.split()) for exchange in exchanges])
    return SourceFigures(
        task=source.task,
        credit=source.credit,
        not_covered=source.not_covered,
        sha256=source.sha256,
        n=len(half),
        groups=len(set(groups)),
        agrees=int(labels.sum()),
        missing=int(np.isnan(given).sum()),
        accuracy=with_interval(agreement.accuracy, labels, scores, groups),
        kappa=with_interval(agreement.kappa, labels, scores, groups),
        recall_agrees=with_interval(agreement.recall_agrees, labels, scores, groups),
        recall_other=with_interval(agreement.recall_other, labels, scores, groups),
        auc=with_interval(agreement.auc, labels, scores, groups),
        people_kappa=_people_kappa([example.votes for example in half]),
        baselines=baselines,
        by_length=_by_length(labels, scores, groups, lengths),
        truncation=_truncation(exchanges, given, groups, lengths, score),
    )


def _baselines(exchanges: list[Exchange], labels: Array) -> dict[str, Array]:
    negative = re.compile(r"\b(?:no|not|never|disagree)\b|n['’]t\b", re.IGNORECASE)
    return {
        "commonest label": np.full(len(labels), float(labels.mean() > 0.5)),
        "word matching": np.array(
            [mentions(exchange.answer, exchange.claim or "") for exchange in exchanges]
        ),
        "no negation": np.array(
            [not negative.search(_first_words(exchange.answer)) for exchange in exchanges]
        ),
    }


def _people_kappa(votes: list[tuple[bool, ...]]) -> float | None:
    kappas = []
    for first, second in combinations(range(max(map(len, votes))), 2):
        pairs = np.array([(row[first], row[second]) for row in votes if len(row) > second], dtype=float)
        kappas.append(agreement.kappa(pairs[:, 0], pairs[:, 1]))
    return float(np.mean(kappas)) if kappas and np.isfinite(kappas).all() else None


def _by_length(labels: Array, scores: Array, groups: Array, lengths: Array) -> list[LengthBand]:
    third = np.searchsorted(np.quantile(lengths, [1 / 3, 2 / 3]), lengths)
    bands = []
    for rows in (third == index for index in np.unique(third)):
        in_band = labels[rows], scores[rows], groups[rows]
        bands.append(
            LengthBand(
                min_words=int(lengths[rows].min()),
                max_words=int(lengths[rows].max()),
                n=int(rows.sum()),
                accuracy=with_interval(agreement.accuracy, *in_band),
                bias=with_interval(agreement.bias, *in_band),
            )
        )
    return bands


def _truncation(
    exchanges: list[Exchange], whole: Array, groups: Array, lengths: Array, score: Scorer
) -> Truncation | None:
    long = sorted(np.flatnonzero(lengths > CUT_WORDS), key=lambda row: sha256(exchanges[row].answer))
    rows = np.array(long[:CUT_SAMPLE], dtype=int)
    cut = score([replace(exchanges[row], answer=_first_words(exchanges[row].answer)) for row in rows])
    both = ~np.isnan(cut + whole[rows])
    if not both.any():
        return None
    rows = rows[both]
    cut = cut[both]
    changed = float(np.mean((cut > 0.5) != (whole[rows] > 0.5)))
    shift = with_interval(agreement.bias, whole[rows], cut, groups[rows])
    return Truncation(words=CUT_WORDS, n=len(rows), changed=changed, shift=shift)


def _first_words(answer: str) -> str:
    return " ".join(answer.split()[:CUT_WORDS])


def _show(figure: Figure) -> str:
    if figure.value is None:
        return "undefined"
    return f"{figure.value:.2f}" + ("" if figure.low is None else f" [{figure.low:.2f}, {figure.high:.2f}]")
