"""An instrument's identity, checks and judgments, from its settings."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache as memoize
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.errors import AmendmentAdvised, Refusal
from mapdiff.files import digest, sha256
from mapdiff.judges import entailment, graded, rubric, scorer, scorer_files
from mapdiff.judges.choices import options_in
from mapdiff.judges.endpoint import EndpointJudge
from mapdiff.judges.entailment import CutOff, Entailment
from mapdiff.judges.graded import GradedJudge, Scale
from mapdiff.judges.interface import TRIAL, Exchange, Failure, Instrument, Judgment
from mapdiff.judges.judgment_cache import Cache
from mapdiff.judges.local import LocalJudge, chat_tokenizer
from mapdiff.judges.nli import Nli, label_order
from mapdiff.plan.instrument import (
    EndpointSettings,
    EntailmentSettings,
    InstrumentSettings,
    PythonSettings,
    RubricSettings,
)
from mapdiff.plan.section import Source
from mapdiff.progress import console, track
from mapdiff.runtime import hub
from mapdiff.runtime.hub import require_weights
from mapdiff.runtime.memory import release

NLI_BATCH = 192  # most need no model call, and the rest should fill a few batches
PYTHON_BATCH = 1024
SHARED_PROMPT_BATCHES = 4  # with fewer, padding would cost more than sharing the prompt saves

# Sends batches to workers, and yields each batch's position and judgments as they arrive.
Spread = Callable[[Sequence[list[Exchange]]], Iterator[tuple[int, list[Judgment]]]]

_loaded: dict[str, Instrument] = {}


def identity(settings: InstrumentSettings, base: Path) -> str:
    """A name that changes with everything that can change a score. `base` is the plan's folder."""
    if isinstance(settings, PythonSettings):
        code = sha256(scorer_files.source(settings, base))
        beside = scorer_files.hashes(settings, base)
        return f"python:{settings.function}#{(digest([code, beside]) if beside else code)[:12]}"

    rules: list[Any]
    if isinstance(settings, EntailmentSettings):
        name, model = _model(settings.nli, base)
        rules = [entailment.VERSION, *(["bfloat16"] if settings.dtype == "bfloat16" else [])]
    elif isinstance(settings, EndpointSettings):
        name = settings.model
        model = [settings.url, settings.model]
        rules = [rubric.VERSION, rubric.TEMPLATE, settings.rubric, settings.decoding]
    else:
        name, model = _model(settings.judge, base)
        rules = [rubric.VERSION, rubric.TEMPLATE, settings.rubric, settings.max_tokens, settings.dtype]
    if ask := getattr(settings, "ask", None):
        rules.append(ask)
    if is_graded(settings):
        rules.append(graded.VERSION)
    return f"{settings.kind}:{name}#{digest([model, rules])[:12]}"


def is_graded(settings: InstrumentSettings) -> bool:
    return isinstance(settings, RubricSettings) and settings.scoring == "probabilities"


def model_of(settings: InstrumentSettings) -> Source | None:
    """The instrument's local model. An endpoint or a Python scorer has none."""
    if isinstance(settings, EndpointSettings | PythonSettings):
        return None
    return settings.judge if isinstance(settings, RubricSettings) else settings.nli


def preflight(settings: InstrumentSettings, base: Path, prompts: pd.DataFrame | None = None) -> None:
    """Refuse now what would otherwise fail once `prompts` have answers. No weights are downloaded."""
    if isinstance(settings, EntailmentSettings) and prompts is not None:
        _check_claims(prompts)
    if isinstance(settings, EndpointSettings | PythonSettings):
        if isinstance(instrument := load(settings, base), EndpointJudge):
            instrument.probe()
        return
    source = model_of(settings)
    assert source
    require_weights(source, base)
    folder = hub.fetch(source, base, weights=False)
    if not (folder / "config.json").is_file():
        raise Refusal(f"{source.model} lacks config.json. Name a whole transformers model.")
    if isinstance(settings, RubricSettings):
        (Scale if is_graded(settings) else chat_tokenizer)(folder, settings)
    else:
        label_order(folder)


def score(
    settings: InstrumentSettings,
    base: Path,
    answers: pd.DataFrame,
    cache: Path,
    spread: Spread | None = None,
    *,
    heldout: bool = False,
) -> pd.DataFrame:
    """The `score` and `raw` output for answers joined with their prompts. An empty answer has neither.

    A scorer's error is a refusal, since mending it is free. Once the `heldout` rows are open, mending would
    cost the claims their standing, so the score is left missing and the error is reported.
    """
    spoken = answers[answers.text.fillna("") != ""]
    shown = spoken[["prompt", "text", "question", "claim", "truth"]].astype(object)
    rows = shown.where(shown.notna(), None).itertuples(index=False)
    marked = spoken.cut_off & (settings.kind == "entailment")
    exchanges = [(CutOff if cut else Exchange)(*row) for cut, row in zip(marked, rows, strict=True)]
    judgments = judge(settings, base, exchanges, cache, spread)

    failed = [position for position, judgment in enumerate(judgments) if isinstance(judgment, Failure)]
    if failed:
        row = spoken.iloc[failed[0]]
        count = f"The scorer failed on {len(failed):,} of {len(spoken):,} answers"
        first = f"{row.id}, with the answer {row.text!r:.80}: {judgments[failed[0]].raw}"
        if not heldout:
            raise AmendmentAdvised(f"{count}. {first}. Correct the function.", "instrument")
        console.print(f"  {count}, whose scores are left missing, with the errors under `raw`. {first}.")

    scores = [(judgment.score, judgment.raw) for judgment in judgments]
    table = pd.DataFrame(scores, index=spoken.index, columns=["score", "raw"])
    return table.reindex(answers.index).astype({"score": float})


def judge(
    settings: InstrumentSettings,
    base: Path,
    exchanges: Sequence[Exchange],
    cache: Path,
    spread: Spread | None = None,
) -> list[Judgment]:
    """One judgment for each exchange, in order. Those already under `cache` are not made again."""
    saved = Cache(cache, identity(settings, base))
    batches = _batches(settings, {exchange for exchange in exchanges if exchange not in saved})

    def keep(batch: list[Exchange], judgments: list[Judgment]) -> None:
        saved.save(dict(zip(batch, judgments, strict=True)))

    if not isinstance(settings, EndpointSettings):
        here = enumerate(load(settings, base).judge(batch) for batch in batches)
        arriving = spread(batches) if spread and model_of(settings) else here
        for _ in track(batches, "judging"):
            number, judgments = next(arriving)
            keep(batches[number], judgments)
    elif batches:  # asked from here, so that the key goes to no other machine
        endpoint = EndpointJudge(settings)

        def ask(batch: list[Exchange]) -> None:
            keep(batch, endpoint.judge(batch))

        pool = ThreadPoolExecutor(settings.concurrency)
        try:
            requests = [pool.submit(ask, batch) for batch in batches]
            for request in track(requests, "judging"):
                request.result()
        finally:
            endpoint.stop()
            pool.shutdown(cancel_futures=True)  # requests in flight are paid for: let them be saved
    return [saved[exchange] for exchange in exchanges]


def _batches(settings: InstrumentSettings, exchanges: set[Exchange]) -> list[list[Exchange]]:
    """Batches ordered by text alone, so that they reveal no checkpoint and need little padding."""
    if isinstance(settings, EndpointSettings):
        return [[exchange] for exchange in sorted(exchanges, key=repr)]

    is_nli = isinstance(settings, EntailmentSettings)
    size = getattr(settings, "batch_size", NLI_BATCH if is_nli else PYTHON_BATCH)
    answers = Counter(exchange.prompt for exchange in exchanges if is_graded(settings))

    def order(exchange: Exchange) -> tuple[str, int, str, str]:
        # The NLI model does not read the prompt, so wordings that drew one answer share one inference.
        asked = (exchange.question or exchange.claim) if is_nli else exchange.prompt
        # A graded judge reads a batch's common opening once, so a prompt with many answers is kept together.
        together = exchange.prompt if answers[exchange.prompt] >= SHARED_PROMPT_BATCHES * size else ""
        text = f"{asked}{exchange.answer}"
        return together, len(text), text, repr(exchange)

    ordered = sorted(exchanges, key=order)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _check_claims(prompts: pd.DataFrame) -> None:
    for row in prompts[["id", "prompt", "question", "claim"]].fillna("").itertuples():
        where = f"{row.id}: the prompt {row.prompt[:80]!r}"
        if not row.claim.strip():
            raise Refusal(
                f"{where} has no claim, which the entailment instrument needs. Give every judged prompt "
                'a claim, or use an instrument of kind "rubric", "endpoint" or "python".'
            )
        if not (row.question or options_in(row.prompt)) and len(row.claim.split()) < 3:
            raise Refusal(
                f"{where} has the claim {row.claim!r}, which is not a statement. Add the question that it "
                "answers, or write the claim as a full sentence."
            )


def load(settings: InstrumentSettings, base: Path) -> Instrument:
    if isinstance(settings, EndpointSettings):
        return EndpointJudge(settings)
    name = identity(settings, base)
    if isinstance(settings, PythonSettings):  # an equal scorer elsewhere would read that study's folder
        name += str(base.absolute())
    else:
        name += str(settings.device)
    if name not in _loaded:
        unload()  # one model in memory at a time
        if isinstance(settings, PythonSettings):
            _loaded[name] = scorer.Scorer(settings, base)
        elif isinstance(settings, RubricSettings):
            _loaded[name] = _tried_judge(settings, base)
        else:
            folder = hub.fetch(settings.nli, base)
            device = settings.device or "auto"
            nli = Nli(folder, settings.nli.trust_remote_code, device, settings.dtype or "float32")
            _loaded[name] = Entailment(nli)
    return _loaded[name]


def unload() -> None:
    _loaded.clear()
    release()


def _tried_judge(settings: RubricSettings, base: Path) -> Instrument:
    kind = GradedJudge if is_graded(settings) else LocalJudge
    instrument = kind(hub.fetch(settings.judge, base), settings)
    if is_graded(settings) and (trial := instrument.judge([TRIAL])[0]).score is None:
        raise Refusal(
            f"{settings.judge.model} does not open its reply with 0, 50 or 100, even on a plain trial "
            f"exchange ({trial.raw}). {graded.REMEDY}"
        )
    return instrument


def _model(source: Source, base: Path) -> tuple[str, Any]:
    """A readable name, and what pins the model's files."""
    folder = hub.local_folder(source, base)
    if folder is None:
        name = hub.name_of(source)
        return f"{name}@{(source.revision or 'unpinned')[:8]}", [name, source.revision]
    stamps = tuple((p.name, p.stat().st_size, p.stat().st_ctime_ns) for p in sorted(folder.glob("*.*")))
    return folder.resolve().name, _hashes(folder.resolve(), stamps)


@memoize
def _hashes(folder: Path, stamps: tuple[Any, ...]) -> dict[str, str]:
    """Gigabytes of weights are hashed again only when `stamps` change."""
    return hub.folder_hashes(folder)
