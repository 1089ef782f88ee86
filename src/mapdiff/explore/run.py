"""An exploration from its inputs to its folder. Nothing is written until the inputs are accepted."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mapdiff.codehash import hash_of, imported_by
from mapdiff.errors import Refusal
from mapdiff.explore import behaviors, whole
from mapdiff.explore import folder as files
from mapdiff.explore.account import Account
from mapdiff.explore.analysis import analyse
from mapdiff.explore.behaviors import OwnScorer
from mapdiff.explore.folder import RESULTS, RESULTS_STAGE, Folder, Record, model_hash
from mapdiff.explore.measures import Evidence
from mapdiff.explore.outputs import Outputs
from mapdiff.explore.prompts import prompts_hash
from mapdiff.explore.size import first_look
from mapdiff.explore.subject import subject_of
from mapdiff.explore.survey import Cache, Surveyor, surveyed_layers
from mapdiff.files import digest, json_bytes
from mapdiff.models.capacity import filling_batch_size
from mapdiff.models.pair import Pair, probes_of
from mapdiff.plan.schema import Checkpoints, Generation
from mapdiff.plan.section import Source
from mapdiff.record.run import LEDGER_FILE
from mapdiff.runtime import hub
from mapdiff.stats.states import CHECKPOINTS


@dataclass(frozen=True)
class Options:
    max_tokens: int = 16
    whole_tokens: int = whole.MOST_TOKENS
    layer: int | None = None
    scorer: OwnScorer | None = None
    batch_size: int | None = None  # by default, what fills a GPU
    plain: bool = False
    command: str = ""  # for the record


def explore(
    folder: Folder,
    settings: Checkpoints,
    prompts: pd.DataFrame,
    options: Options,
    show: Callable[[Account], None] = lambda _: None,
) -> None:
    """Write every result, unless the same inputs, options and code have done so and the files are intact.

    `show` is given what is known so far, whenever that grows.
    """
    models = {c: model_hash(getattr(settings, c), Path()) for c in CHECKPOINTS}
    inputs = models | {"prompts": prompts_hash(prompts)}
    if folder.exists and not folder.has_ledger:
        _require_same_exploration(folder, inputs, settings, options)
        return

    outputs = Outputs(folder.path)
    _require_usable(outputs, inputs, settings)
    code = hash_of(imported_by(__name__))
    sources = {c: _relative(getattr(settings, c), folder.path) for c in CHECKPOINTS}
    scorer = options.scorer.option_from(folder.path) if options.scorer else None
    chosen = [options.max_tokens, options.whole_tokens, options.layer, options.plain, scorer]
    version = digest([code, settings.model_copy(update=sources).model_dump(), chosen, prompts.to_csv()])
    # A scorer may read any file, so it always runs again.
    if not scorer and _is_current(outputs, version):
        return

    cache = Cache(outputs, [code, models, options.plain])
    pair = _checked_pair(settings, prompts, options)
    layers = surveyed_layers(pair.prompter.config.num_hidden_layers, options.layer)
    surveyor = Surveyor(pair, layers, cache, options.scorer)
    look = first_look(surveyor, prompts)
    record = Record(
        inputs=inputs,
        checkpoints=pair.settings.model_copy(
            update=sources | {"template": pair.prompter.template, "batch_size": settings.batch_size}
        ),
        generation=pair.generation,
        notes=pair.prompter.notes,
        command=options.command,
        format_name=pair.prompter.format_name,
        example_id=look.example.id,
        example_text=pair.prompter.shown(look.example.messages),
        example_answers=look.example_answers,
        sampled_answers=look.sampled_answers,
        surveyed=layers,
        whole_tokens=whole.limit_of(surveyor, prompts, options.whole_tokens),
        scorer=scorer,
    )
    tables = {files.PROMPTS: prompts, files.SIZE: look.size}
    show(Account(record, tables, folder.path))

    with outputs.writing():
        _require_usable(outputs, inputs, settings)  # another process may have finished here meanwhile
        cache.start_writing()
        subject = subject_of(surveyor, look.size.iloc[0], prompts)
        tables |= {files.WORDS: subject.words, files.SAMPLES: subject.samples}
        verdict = "noise" if subject.is_noise else look.size.verdict
        tables[files.SIZE] = look.size.assign(verdict=verdict, neutral_kl=subject.neutral_kl)
        show(Account(record, tables, folder.path))

        arrays = surveyor.survey(prompts, "answering")
        evidence = surveyor.evidence(prompts, arrays)
        tables |= _answer_tables(surveyor, evidence, record.whole_tokens)
        show(Account(record, tables, folder.path))

        analysis = analyse(surveyor, evidence, arrays, options.layer)
        checkpoints = record.checkpoints.model_copy(update={"layer": analysis.layer})
        record = record.model_copy(update={"checkpoints": checkpoints, "finished": version})
        contents = {
            name: files.table_content(name, table) for name, table in (tables | analysis.tables).items()
        }
        contents[files.RECORD] = json_bytes(record.model_dump(mode="json"))
        outputs.write(RESULTS_STAGE, {"inputs": inputs, "version": version}, contents | analysis.contents)


def observe_again(folder: Folder, prompts: pd.DataFrame) -> Evidence:
    """What the explored pair does on other prompts, in the same format. Nothing is written."""
    record = folder.finished()
    scorer = OwnScorer.named(record.scorer, folder.path) if record.scorer else None
    settings = folder.checkpoints()
    if settings.device == "cuda":  # this may be another machine
        settings = settings.model_copy(update={"device": "auto"})
    pair = _checked_pair(settings, prompts, Options(record.generation.max_tokens))
    surveyor = Surveyor(pair, record.surveyed, scorer=scorer)
    return surveyor.evidence(prompts, surveyor.survey(prompts, "answering"))


def _checked_pair(settings: Checkpoints, prompts: pd.DataFrame, options: Options) -> Pair:
    """Checks the pair, the layer and every prompt, with no weights loaded. Reasoning is off, or left out."""
    generation = Generation(max_tokens=options.max_tokens)
    settings = settings.model_copy(update={"layer": options.layer or 0})
    pair = Pair(
        settings, generation, 0, Path(), plain=options.plain, probes=probes_of(list(prompts.messages))
    )
    for source in (settings.pre, settings.post):
        hub.require_weights(source, Path())
    pair = pair.changed(generation, thinking=pair.prompter.usual_thinking or "skip")
    pair.prompter.check_prompts(dict(zip(prompts.id, prompts.messages, strict=True)), options.max_tokens)
    token_ids = [pair.prompter.encode(messages) for messages in prompts.messages]
    return pair.changed(generation, batch_size=options.batch_size or filling_batch_size(pair, token_ids))


def _answer_tables(surveyor: Surveyor, evidence: Evidence, whole_tokens: int) -> dict[str, pd.DataFrame]:
    ids = evidence.prompts.id.to_numpy()
    answers = (
        side.answers[["text", "tokens", "cut_off"]].assign(id=ids, checkpoint=checkpoint)
        for checkpoint, side in zip(CHECKPOINTS, (evidence.pre, evidence.post), strict=True)
    )
    whole_answers = whole.whole_answers(surveyor, evidence, whole_tokens)
    behavior_rows = [*behaviors.rows_of(evidence, surveyor.scorer), whole.length_row(whole_answers)]
    return {
        files.ANSWERS: pd.concat(answers),
        files.SCORES: behaviors.score_table(evidence),
        files.WHOLE: whole_answers,
        files.BEHAVIORS: pd.DataFrame(behavior_rows),
    }


def _require_usable(outputs: Outputs, inputs: dict[str, str], settings: Checkpoints) -> None:
    """Refuse a folder that is a model's, a run's or another exploration's, or has a file in the way."""
    folder = outputs.folder
    for checkpoint in CHECKPOINTS:
        if hub.local_folder(getattr(settings, checkpoint), Path()) == folder.resolve():
            raise Refusal(f"{folder} is the folder of --{checkpoint}. Give another folder as --out.")
    if (folder / LEDGER_FILE).exists():
        raise Refusal(f"{folder} holds a study's run. Give another folder as --out.")
    if finished := outputs.ledger.stages().get(RESULTS_STAGE):
        _refuse_differences(folder, finished.data["inputs"], inputs)
    outputs.require_room([*RESULTS, "cache/batch"])  # `cache` must be a folder


def _require_same_exploration(
    folder: Folder, inputs: dict[str, str], settings: Checkpoints, options: Options
) -> None:
    """Without a ledger nothing shows which files are mapdiff's, so the folder is only ever read."""
    record = folder.finished()
    given = {"max-tokens": options.max_tokens, "layer": options.layer, "scorer": options.scorer}
    given |= settings.model_dump(include={"dtype", "template", "system"})
    stored = record.checkpoints.model_dump() | {"max-tokens": record.generation.max_tokens, "scorer": None}
    given = {option: value for option, value in given.items() if value is not None}
    _refuse_differences(folder.path, stored | record.inputs, inputs | given)


def _refuse_differences(folder: Path, stored: Mapping[str, object], given: Mapping[str, object]) -> None:
    for option, value in given.items():
        if stored[option] != value:
            raise Refusal(
                f"{folder} holds an exploration that differs in --{option}. "
                "Give another folder as --out, or delete that one."
            )


def _is_current(outputs: Outputs, version: str) -> bool:
    finished = outputs.ledger.stages().get(RESULTS_STAGE)
    if finished is None or finished.data["version"] != version:
        return False
    return all(outputs.read(name) is not None for name in finished.files)


def _relative(source: Source, folder: Path) -> Source:
    """With a local model named from `folder`."""
    if source.revision:
        return source
    path = os.path.relpath(Path(source.model).resolve(), folder.resolve())
    return source.model_copy(update={"model": Path(path).as_posix()})
