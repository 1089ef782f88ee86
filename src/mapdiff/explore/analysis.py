"""From the survey's answers and states to an exploration's findings, maps and features."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore import layers, measures, rules, wording
from mapdiff.explore.attribution import attribute
from mapdiff.explore.findings import Change, Search, stands_out
from mapdiff.explore.measures import Evidence
from mapdiff.explore.schemas import SCHEMAS
from mapdiff.explore.size import split_sample
from mapdiff.explore.survey import STATES, Surveyor, array_bytes
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.maps.fit import maps_as_arrays
from mapdiff.saes.formats import sae_files
from mapdiff.stats.arrays import Array

EXAMPLES = 4  # of each finding


class Analysis(NamedTuple):
    layer: int
    tables: dict[str, pd.DataFrame]
    contents: dict[str, bytes]  # of the other files


def analyse(
    surveyor: Surveyor, evidence: Evidence, arrays: dict[str, Array], given_layer: int | None
) -> Analysis:
    prompts = evidence.prompts
    curve = layers.curve(prompts, arrays, surveyor.layers, given_layer)
    chosen = int(curve.chosen.argmax())
    surveyor = surveyor.at(surveyor.layers[chosen])

    search = Search(prompts, evidence.contexts)
    text = measures.of_text(evidence, ~search.test)
    leanings = measures.of_leanings(evidence, ~search.test)
    confirmed = search.confirmed([*measures.of_behaviors(evidence), text, *leanings])
    findings = search.findings(confirmed)
    overall = search.overall(text, leanings, findings)

    if findings:
        teaching = split_sample(prompts).teaching
        surveyor = surveyor.with_arms(teaching, arrays["tokens_post"][teaching.index])
    attributions = attribute(findings, surveyor, evidence, arrays["tokens_pre"])
    surveyor.pair.unload()

    features, contents = _features(prompts, {name: arrays[name][:, chosen] for name in STATES}, findings)
    finding_table = _change_table(findings, evidence).join(
        pd.DataFrame(
            attribution._asdict() | closest | {"stands_out": stands_out(finding, confirmed)}
            for finding, attribution, closest in zip(findings, attributions, features, strict=True)
        )
    )
    tables = {
        files.LAYERS: curve,
        files.OVERALL: _change_table(overall, evidence).filter(list(SCHEMAS["overall"].columns)),
        files.FINDINGS: finding_table,
        files.RESPONSES: _response_table({"findings": findings, "overall": overall}, prompts),
        files.EXAMPLES: _example_table(findings, prompts),
    }
    contents[files.PROBES] = array_bytes(rules.probe_arrays(findings))
    return Analysis(surveyor.pair.settings.layer, tables, contents)


def _features(
    prompts: pd.DataFrame, states: dict[str, Array], findings: list[Change]
) -> tuple[list[dict[str, float]], dict[str, bytes]]:
    """For each finding, the context feature closest to its trigger and the answer feature to its change.

    Also the files of the states, maps and SAEs. There are none if one checkpoint hardly ever answers.
    """
    answered_states, answered = layers.states_of(prompts, states)
    if not layers.has_enough_items(prompts[answered]):
        return [{f"{kind}_feature": np.nan for kind in Saes._fields} for _ in findings], {}
    maps, saes = layers.maps_and_saes(prompts, states)
    contents = {files.STATES: array_bytes(states), files.MAPS: array_bytes(maps_as_arrays(maps))}
    for kind, sae in saes._asdict().items():
        contents |= {f"saes/{kind}/{name}": content for name, content in sae_files(sae).items()}

    encoded = Encoded(answered_states, saes)
    contexts = encoded.context.only(np.arange(len(saes.context.bias))).mean.toarray()
    changes = encoded.answer.only(np.arange(len(saes.answer.bias))).change.toarray()
    features = []
    for finding in findings:
        rows = finding.measured[answered]
        response = (finding.after - finding.before)[answered]
        features.append(
            {
                "context_feature": layers.closest(contexts[rows], finding.inside[answered][rows]),
                "answer_feature": layers.closest(changes[rows], response[rows]),
            }
        )
    return features, contents


def _change_table(changes: list[Change], evidence: Evidence) -> pd.DataFrame:
    return pd.DataFrame(
        {"rank": rank} | wording.row_of(change, evidence) | rules.columns_of(change)
        for rank, change in enumerate(changes, 1)
    )


def _response_table(changes_by_table: dict[str, list[Change]], prompts: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"table": table, "rank": rank, "inside": change.inside[row], "shows": change.shows[row]}
        | _values(change, prompts, row)
        for table, changes in changes_by_table.items()
        for rank, change in enumerate(changes, 1)
        for row in np.flatnonzero(change.measured).tolist()
    )


def _example_table(findings: list[Change], prompts: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"rank": rank} | _values(finding, prompts, row)
        for rank, finding in enumerate(findings, 1)
        for row in finding.examples[:EXAMPLES]
    )


def _values(change: Change, prompts: pd.DataFrame, row: int) -> dict[str, object]:
    return {
        "id": prompts.id[row],
        "before": wording.natural(change.measure, change.before[row]),
        "after": wording.natural(change.measure, change.after[row]),
    }
