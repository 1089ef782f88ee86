"""An exploration's steps, in order."""

from pathlib import Path

import numpy as np
import pandas as pd

from mapdiff.codehash import hash_of, imported_by
from mapdiff.errors import Refusal
from mapdiff.exploration import folder as files
from mapdiff.exploration import layers, measures, wording
from mapdiff.exploration.attribution import attribute
from mapdiff.exploration.capture import Surveyor, choose_format, surveyed_layers
from mapdiff.exploration.findings import Change, Search
from mapdiff.exploration.folder import Folder, Record
from mapdiff.files import digest, write_atomic
from mapdiff.maths.arrays import Array
from mapdiff.maths.features import Encoded
from mapdiff.maths.states import CHECKPOINTS
from mapdiff.models.pair import Pair, probes_of, unpadded
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Source
from mapdiff.progress import console
from mapdiff.runtime import hub
from mapdiff.saes.formats import sae_files
from mapdiff.stages.artifacts import maps_as_arrays

EXAMPLES = 4
FEWEST_ANSWERED = 4  # in each half


def explore(
    folder: Folder, settings: Checkpoints, max_tokens: int, prompts: pd.DataFrame, layer: int | None = None
) -> None:
    """Write every table, unless the same inputs, options and code have already done so."""
    inputs = {c: _identity(getattr(settings, c)) for c in CHECKPOINTS}
    inputs["prompts"] = digest(prompts.to_numpy().tolist())
    record = Record(inputs=inputs, checkpoints=settings, generation=Generation(max_tokens=max_tokens))
    version = digest([hash_of(imported_by(__name__)), settings.dtype, max_tokens, layer])
    folder.check_can_hold(inputs)
    if folder.exists and folder.record.finished == version and folder.is_whole:
        return
    surveyor = prepare(folder, record, prompts, layer)
    with folder.exclusive():
        folder.write_record(record)
        surveyor, formats = choose_format(surveyor, prompts)
        folder.write_table(files.FORMATS, formats)
        arrays = surveyor.survey(prompts, "answering")
        pair = _analyse(folder, surveyor, prompts, arrays, layer)
        made = {
            "notes": pair.prompter.notes,
            "checkpoints": pair.settings,
            "generation": pair.generation,
            "finished": version,
        }
        folder.write_record(record.model_copy(update=made))


def prepare(folder: Folder, record: Record, prompts: pd.DataFrame, layer: int | None) -> Surveyor:
    """Check the pair and the layer, with no weights loaded."""
    settings = record.checkpoints.model_copy(update={"layer": layer or 0, "template": "plain"})
    pair = Pair(settings, record.generation, 0, Path(), probes=probes_of(prompts.messages.tolist()))
    for source in (settings.pre, settings.post):
        hub.require_weights(source, Path())
    blocks = surveyed_layers(pair.prompter.config.num_hidden_layers, layer)
    return Surveyor(pair, blocks, folder, record.inputs)


def _identity(source: Source) -> str:
    folder = hub.local_folder(source, Path())
    return digest(hub.folder_hashes(folder) if folder else source.model_dump())


def _analyse(
    folder: Folder, surveyor: Surveyor, prompts: pd.DataFrame, arrays: dict[str, Array], layer: int | None
) -> Pair:
    answers = {c: answers_of(surveyor.pair, prompts, arrays, c) for c in CHECKPOINTS}
    _check_answered(prompts, arrays)
    folder.write_table(files.PROMPTS, prompts)
    folder.write_table(files.ANSWERS, pd.concat(answers.values()))

    console.print("  searching")
    curve = layers.curve(prompts, arrays, surveyor.layers, layer)
    folder.write_table(files.LAYERS, curve)
    at, limit = int(curve.chosen.argmax()), surveyor.pair.generation.max_tokens
    surveyor, search = surveyor.at(surveyor.layers[at]), Search(prompts, arrays["context_pre"])
    text = measures.of_text(answers, prompts.prompt, limit, ~search.test)
    words = surveyor.words.names
    leanings = measures.of_leanings(
        arrays.pop("chances_pre"), arrays.pop("chances_post"), words, ~search.test
    )
    findings = search.findings(text, leanings)
    overall = pd.DataFrame(
        [wording.row_of(c, answers, limit) for c in search.overall(text, leanings, findings)]
    )
    folder.write_table(files.OVERALL, overall.filter(regex="^(?!context|elsewhere)"))

    places = attribute(findings, surveyor, prompts, arrays)
    surveyor.pair.unload()
    states = {name: array[:, at] for name, array in arrays.items() if not name.startswith("tokens")}
    features = _closest_features(folder, prompts, states, findings)
    rows = [
        wording.row_of(finding, answers, limit) | own | {"rank": rank, "where": where, "writer_share": share}
        for rank, (finding, own, (where, share)) in enumerate(zip(findings, features, places, strict=True), 1)
    ]
    folder.write_table(files.FINDINGS, pd.DataFrame(rows))
    folder.write_table(files.EXAMPLES, _examples(findings, prompts, limit))
    return surveyor.pair


def answers_of(pair: Pair, prompts: pd.DataFrame, arrays: dict[str, Array], checkpoint: str) -> pd.DataFrame:
    tokens = list(map(unpadded, arrays[f"tokens_{checkpoint}"]))
    texts, lengths = list(map(pair.prompter.text, tokens)), np.array(list(map(len, tokens)))
    cut_off = lengths == pair.generation.max_tokens
    return pd.DataFrame({"id": prompts.id, "text": texts, "tokens": lengths, "cut_off": cut_off}).assign(
        checkpoint=checkpoint
    )


def _check_answered(prompts: pd.DataFrame, arrays: dict[str, Array]) -> None:
    has = {c: np.isfinite(arrays[f"answer_{c}"]).all((1, 2)) for c in CHECKPOINTS}
    items = prompts.item.where(has["pre"] & has["post"]).groupby(prompts.half).nunique()
    if items.min() < FEWEST_ANSWERED:
        raise Refusal(
            f"Of {len(prompts):,} prompts, pre answered {has['pre'].sum():,} and post {has['post'].sum():,}, "
            "which leaves too few to compare. Give prompts that both checkpoints can answer. For a model "
            "that reasons before it replies, raise --max-tokens."
        )


def _closest_features(
    folder: Folder, prompts: pd.DataFrame, states: dict[str, Array], findings: list[Change]
) -> list[dict[str, float]]:
    """Store the layer's states, maps and SAEs, and match each finding to a feature of each SAE."""
    maps, saes = layers.maps_and_saes(prompts, states)
    folder.write_arrays(files.STATES, states)
    folder.write_arrays(files.MAPS, maps_as_arrays(maps))
    for kind, sae in saes._asdict().items():
        for name, content in sae_files(sae).items():
            write_atomic(folder.path / "saes" / kind / name, content)
    own, answered = layers.states_of(prompts, states)
    rows = Encoded(own, saes)
    contexts, answers = rows.context.only(every := np.arange(len(saes.context.bias))), rows.answer.only(every)
    return [
        {
            "context_feature": layers.closest(contexts.mean.toarray(), f.inside[answered]),
            "answer_feature": layers.closest(answers.change.toarray(), (f.after - f.before)[answered]),
        }
        for f in findings
    ]


def _examples(findings: list[Change], prompts: pd.DataFrame, limit: int) -> pd.DataFrame:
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
