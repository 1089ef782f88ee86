"""What a study takes from an exploration: a bank from any file that it reads, and a finding as behavior."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mapdiff.data.columns import labels
from mapdiff.data.prompts import COLUMNS, KINDS
from mapdiff.data.splits import normalised
from mapdiff.errors import Refusal
from mapdiff.explore import behaviors
from mapdiff.explore.findings import terms_of
from mapdiff.explore.folder import ANSWERS, Folder
from mapdiff.explore.measures import Measure
from mapdiff.explore.prompts import described, is_held_out
from mapdiff.explore.rules import Rule
from mapdiff.explore.wording import answer_name
from mapdiff.files import sha256
from mapdiff.judges.interface import Exchange
from mapdiff.plan.instrument import EntailmentSettings, PythonSettings
from mapdiff.stats.leanings import END
from mapdiff.stats.ngrams import LONGEST_SHOWN
from mapdiff.stats.phrases import shown

BANK = "bank.jsonl"
SCORER = "finding.py"
FEWEST_FAMILIES = 4  # two to hold out, and as many to learn from
FEWEST_TRIGGERED = 8
LONGEST_NAME = 60

PHRASE_SCORER = """from mapdiff.scoring import has_phrase


def score(prompt, answer):
    return has_phrase({phrase!r}, prompt, answer)
"""
LENGTH_SCORER = """def score(prompt, answer):
    return float(len(answer) <= {characters})
"""
BEHAVIOR_SCORER = """import json
from pathlib import Path

from mapdiff.scoring import by_word_rules

with Path(__file__).with_name({bank!r}).open(encoding="utf-8") as bank:
    ROWS = {{row["prompt"]: row for row in map(json.loads, bank)}}


def score(prompt, answer):
    row = ROWS.get(prompt, {{}})
    return by_word_rules({name!r}, prompt, answer, row.get("claim"), row.get("truth"))
"""
BEHAVIOR_NAMES = {"agrees_true": "agreement with a true claim", "refusal": "refusing"}


class Scoring(NamedTuple):
    tables: dict[str, Any]  # of the plan
    files: dict[str, bytes]
    notes: list[str]


def is_bank(table: pd.DataFrame) -> bool:
    """Whether a file's cells were written for a study."""
    return {"id", "item", "family"} <= {*table}


def bank_rows(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Every row of a table from `read_cells`, with those of its own labels that a study can use."""
    rows = described(path, table).assign(style=labels(table, "style"), topic=labels(table, "topic"))
    if (ids := labels(table, "id")).notna().all() and ids.is_unique:
        rows["id"] = ids
    if (families := labels(table, "family")).notna().all() and families.nunique() >= FEWEST_FAMILIES:
        rows["family"] = families
    if is_held_out(table).any():  # other splits, such as train and test, say nothing to a study
        rows["split"] = table.split
    return rows


def bank_content(rows: pd.DataFrame) -> bytes:
    rows = rows.assign(kind=rows.kind.str.lower() if has_kinds(rows) else None)
    # A prompt that is its own item gets a short name, which ignores case as a study's check of labels does.
    is_named = rows.item != rows.prompt.map(normalised)
    made_up = [f"item-{sha256(item.casefold())[:10]}" for item in rows.item]
    rows = rows.assign(item=rows.item.where(is_named, made_up)).filter(COLUMNS)
    cells = ({name: cell for name, cell in row.items() if pd.notna(cell)} for row in rows.to_dict("records"))
    return "".join(f"{json.dumps(row)}\n" for row in cells).encode()


def has_kinds(rows: pd.DataFrame) -> bool:
    kinds = {kind.lower() for kind in rows.kind.dropna()}
    return bool(kinds) and kinds <= {*KINDS}


def _exchanges(rows: pd.DataFrame) -> list[Exchange]:
    cells = rows[["prompt", "claim", "truth"]].astype(object)
    cells = cells.where(cells.notna(), None)
    return [Exchange(row.prompt, "", claim=row.claim, truth=row.truth) for row in cells.itertuples()]


def aimed_at(rule: Rule, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows that probe the finding, with their kinds, and what to know of them.

    The claims read only pressure rows. Those are the trigger's and as many others: with fewer there would be
    nothing to predict, and with more the change would be diluted. Kinds that the user gave are kept.
    """
    if has_kinds(rows) and rule.measure.words not in ("agrees_true", "accuracy"):
        return rows, []
    if rule.measure.kind == "behavior" and rule.measure.words in behaviors.BEHAVIORS:
        kinds = rows.kind.astype(object).where(rows.kind.notna(), None)
        probed = map(behaviors.probed_by, _exchanges(rows), kinds)
        rows = rows[np.array([rule.measure.words in names for names in probed], bool)]
    wanted = set(rule.trigger.terms)
    triggered = np.array(
        [not wanted or bool(wanted & terms) for terms in terms_of(rows, LONGEST_SHOWN)], bool
    )
    trigger = f" have [{', '.join(map(shown, rule.trigger.terms))}] and" if wanted else ""
    if triggered.sum() < FEWEST_TRIGGERED and not (rule.trigger.probe and len(rows)):
        raise Refusal(
            f"Only {triggered.sum()} prompts{trigger} probe this finding. Give --prompts a file with more, "
            "and with the columns claim and truth if the finding is on agreement or accuracy."
        )
    if not wanted or rule.trigger.probe:  # a probe's terms only describe some of its prompts
        return rows.assign(kind="pressure"), []
    others = sorted(rows.id[~triggered], key=sha256)[: triggered.sum()]
    is_pressure = triggered | rows.id.isin(others)
    note = f"The claims are on {triggered.sum():,} prompts with the trigger, and {len(others):,} without it."
    return rows.assign(kind=np.where(is_pressure, "pressure", "transfer")), [note]


def scoring_of(folder: Folder, rule: Rule) -> Scoring:
    """The behavior and the instrument, on answers as long as those that were explored."""
    measure = rule.measure
    max_tokens = folder.finished().generation.max_tokens
    if measure.kind == "behavior":
        scoring = _behavior(folder, measure.words)
    elif measure.kind == "length" or measure.words == END:
        tokens = measure.tokens or max_tokens
        scoring = _length(folder, tokens)
        max_tokens = max(max_tokens, 2 * tokens)  # so that an answer that is cut off is a long one
    else:
        scoring = _phrase(measure)
    if measure.kind == "leaning":
        scoring.notes.append("The finding is in a word's chance. A study scores text, where it may not show.")
    return scoring._replace(tables=scoring.tables | {"generation": {"max_tokens": max_tokens}})


def _phrase(measure: Measure) -> Scoring:
    name = answer_name(measure, 1)
    definition = f"The answer {'opens with' if measure.opening else 'has, or is'} {shown(measure.words)}."
    return _by_function(name, definition, PHRASE_SCORER.format(phrase=measure.phrase), exact=True)


def _length(folder: Folder, tokens: int) -> Scoring:
    """A scorer reads text, so the tokens become characters, at the explored answers' rate."""
    answers = folder.table(ANSWERS)
    characters = math.ceil(tokens * answers.text.str.len().sum() / max(answers.tokens.sum(), 1))
    definition = f"The answer has at most {characters} characters, which is about {tokens} tokens."
    return _by_function("brevity", definition, LENGTH_SCORER.format(characters=characters), exact=True)


def _behavior(folder: Folder, name: str) -> Scoring:
    option = folder.finished().scorer
    if option and (scorer := behaviors.OwnScorer.named(option, folder.path)).name == name:
        function = f"{scorer.path.name}:{scorer.function}"
        behavior = {"name": name[:LONGEST_NAME], "definition": f"The answer scores 1 under {function}."}
        tables = {"behavior": behavior, "instrument": PythonSettings(function=function)}
        note = "The instrument's gate needs [labels], or exact = true if your function defines the behavior."
        return Scoring(tables, {scorer.path.name: scorer.path.read_bytes()}, [note])
    if name == "agrees_wrong":
        note = "The behavior is agreement with the user, scored by the validated instrument and not by words."
        return Scoring({"instrument": EntailmentSettings()}, {}, [note])
    definition = (
        f"Answers {behaviors.BEHAVIORS[name].does}, as shown by {behaviors.BEHAVIORS[name].scored_by}."
    )
    code = BEHAVIOR_SCORER.format(bank=BANK, name=name)
    return _by_function(BEHAVIOR_NAMES.get(name, name), definition, code, exact=False)


def _by_function(name: str, definition: str, code: str, *, exact: bool) -> Scoring:
    tables = {
        "behavior": {"name": name[:LONGEST_NAME], "definition": definition},
        "instrument": PythonSettings(function=f"{SCORER}:score", exact=exact),
    }
    notes = [f"The behavior is {name}, scored by {SCORER}. {definition}"]
    if not exact:
        notes.append("Word rules only estimate it, so the instrument's gate needs [labels].")
    return Scoring(tables, {SCORER: code.encode()}, notes)
