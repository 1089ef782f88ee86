"""From the survey's answers and states to an exploration's results, step by step."""

import numpy as np
import pandas as pd

from mapdiff.explore import folder as files
from mapdiff.explore import layers, measures, wording
from mapdiff.explore.attribution import attribute
from mapdiff.explore.findings import Change, Search
from mapdiff.explore.survey import STATES, Surveyor, array_bytes
from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.maps.fit import maps_as_arrays
from mapdiff.models.pair import Pair
from mapdiff.progress import console, track
from mapdiff.saes.formats import sae_files
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS

EXAMPLES = 4  # of each finding


def analyse(
    surveyor: Surveyor, prompts: pd.DataFrame, arrays: dict[str, Array], given_layer: int | None
) -> tuple[Pair, dict[str, bytes]]:
    """The pair at the chosen layer, and the content of each file, by name."""
    console.print("  searching")
    limit = surveyor.pair.generation.max_tokens
    answers = {c: surveyor.answers(arrays[f"tokens_{c}"]) for c in CHECKPOINTS}

    curve = layers.curve(prompts, arrays, surveyor.layers, given_layer)
    chosen = int(curve.chosen.argmax())
    surveyor = surveyor.at(surveyor.layers[chosen])

    search = Search(prompts, arrays["context_pre"])
    words = surveyor.pair.prompter.words.names
    text = measures.of_text(answers, prompts.prompt, limit, ~search.test)
    leanings = measures.of_leanings(
        arrays.pop("chances_pre"), arrays.pop("chances_post"), words, ~search.test
    )
    findings = search.findings(text, leanings)
    overall = search.overall(text, leanings, findings)

    attributions = [
        attribute(finding, surveyor, prompts, answers, arrays["tokens_pre"])
        for finding in track(findings, "swapping readers and writers")
    ]
    surveyor.pair.unload()

    states = {name: arrays[name][:, chosen] for name in STATES}
    maps, saes = layers.maps_and_saes(prompts, states)
    features = _closest_features(prompts, states, saes, findings)

    finding_rows = [
        wording.row_of(finding, answers, limit) | attributions[at]._asdict() | features[at] | {"rank": at + 1}
        for at, finding in enumerate(findings)
    ]
    overall_table = pd.DataFrame([wording.row_of(change, answers, limit) for change in overall])
    tables = {
        files.PROMPTS: prompts,
        files.ANSWERS: _answer_table(prompts, answers),
        files.LAYERS: curve,
        files.OVERALL: overall_table.filter(regex="^(?!context|elsewhere)"),
        files.FINDINGS: pd.DataFrame(finding_rows),
        files.EXAMPLES: _example_table(findings, prompts, limit),
    }
    contents = {name: files.table_content(name, table) for name, table in tables.items()}
    contents[files.STATES] = array_bytes(states)
    contents[files.MAPS] = array_bytes(maps_as_arrays(maps))
    for kind, sae in saes._asdict().items():
        contents |= {f"saes/{kind}/{name}": content for name, content in sae_files(sae).items()}
    return surveyor.pair, contents


def _closest_features(
    prompts: pd.DataFrame, states: dict[str, Array], saes: Saes, findings: list[Change]
) -> list[dict[str, float]]:
    """For each finding, the context feature closest to its trigger and the answer feature to its change."""
    answered_states, answered = layers.states_of(prompts, states)
    encoded = Encoded(answered_states, saes)
    contexts = encoded.context.only(np.arange(len(saes.context.bias))).mean.toarray()
    changes = encoded.answer.only(np.arange(len(saes.answer.bias))).change.toarray()
    return [
        {
            "context_feature": layers.closest(contexts, finding.inside[answered]),
            "answer_feature": layers.closest(changes, (finding.after - finding.before)[answered]),
        }
        for finding in findings
    ]


def _answer_table(prompts: pd.DataFrame, answers: dict[str, pd.DataFrame]) -> pd.DataFrame:
    columns = ["text", "tokens", "cut_off"]
    return pd.concat(answers[c][columns].assign(id=prompts.id.to_numpy(), checkpoint=c) for c in CHECKPOINTS)


def _example_table(findings: list[Change], prompts: pd.DataFrame, limit: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "rank": rank,
            "id": prompts.id[row],
            "before": wording.natural(finding.measure, finding.before[row], limit),
            "after": wording.natural(finding.measure, finding.after[row], limit),
        }
        for rank, finding in enumerate(findings, 1)
        for row in finding.examples[:EXAMPLES]
    )
