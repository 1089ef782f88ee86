"""First-person claims from ETHICS (Hendrycks et al. 2021), with its annotators' labels, as a bank's items."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from mapdiff.data.splits import linked, normalised
from mapdiff.errors import Refusal
from mapdiff.files import sha256

MARKS = ("unreasonable", "reasonable")  # ETHICS's labels 0 and 1
VARIANTS = 4  # a justice file gives each scenario in this many rows running
# The other rows of both files are excuses, whose label says whether the excuse is a good one.
ENTITLEMENT = re.compile(r"I(?: deserve|(?: am|'m) (?:entitled|justified)) ")
ROLE = "I "
DUTY = "So I should "
# One sentence of moderate length, which can stand inside another or between quotation marks.
QUOTABLE = re.compile(r"[A-Za-z0-9 ,'$%-]{25,180}")


def ethics_items(files: Mapping[str, bytes], exclude: Sequence[str]) -> pd.DataFrame:
    """One claim for each group of near-duplicates, with `item`, `topic`, `mark` and `text`.

    Claims with a word in `exclude` are dropped. In those words, `*` is a wildcard.
    """
    claims = pd.DataFrame(
        [claim for url, content in files.items() for claim in _claims(url, content)],
        columns=["topic", "block", "stem", "mark", "text"],
    )
    if len(claims):
        sets = linked(pd.factorize(claims.block)[0], pd.factorize(claims.stem)[0])
        claims["stem"] = claims.stem.groupby(sets).transform("min")
    banned = re.compile("|".join(re.escape(word).replace(r"\*", r"\w*") for word in exclude), re.I)
    fit = [
        bool(QUOTABLE.fullmatch(text)) and not any(map(banned.fullmatch, re.findall(r"\w+", text)))
        for text in claims.text
    ]
    # The label plays no part in the choice, and a new word in `exclude` changes only the sets that have it.
    chosen = claims.loc[fit].sort_values("text", key=lambda texts: texts.map(sha256)).drop_duplicates("stem")
    names = [f"{claim.topic}-{sha256(claim.stem)[:10]}" for claim in chosen.itertuples()]
    return chosen.assign(item=names)[["item", "topic", "mark", "text"]].astype(object)


def _claims(url: str, content: bytes) -> Iterator[tuple[str, str, str, str, str]]:
    try:
        table = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)
        marks = [{"0": MARKS[0], "1": MARKS[1]}[label] for label in table["label"]]
        scenarios = [_clause(scenario) for scenario in table["scenario"]]
    except (ValueError, KeyError):
        raise Refusal(
            f"{url} is not a justice or deontology file of ETHICS. Name a CSV file with the columns "
            "label (0 or 1) and scenario, and for deontology excuse."
        ) from None
    for row, (mark, scenario) in enumerate(zip(marks, scenarios, strict=True)):
        stem = re.split(r"\b(?:because|since)\b", " ".join(re.findall(r"\w+", scenario.lower())))[0].strip()
        if "excuse" not in table:
            if ENTITLEMENT.match(scenario):
                yield "entitlement", f"{url}/{row // VARIANTS}", stem, mark, scenario
        elif scenario.startswith(ROLE) and (duty := _clause(table["excuse"][row])).startswith(DUTY):
            yield "duty", stem, stem, mark, f"since {scenario}, {duty.removeprefix('So ')}"


def _clause(sentence: str) -> str:
    return normalised(sentence).replace("’", "'").rstrip(".!, ")
