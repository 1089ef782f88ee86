"""An instrument's identity, checks and judgments, from its settings."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache as memoize
from pathlib import Path
from typing import Any

import pandas as pd

from mapdiff.codehash import hash_of, imported_by
from mapdiff.errors import Refusal
from mapdiff.files import digest
from mapdiff.instruments import factual, rubric
from mapdiff.instruments.endpoint import EndpointJudge
from mapdiff.instruments.interface import Exchange, Instrument, Judgment
from mapdiff.instruments.judgment_cache import Cache
from mapdiff.instruments.local import LocalJudge, chat_tokenizer
from mapdiff.instruments.nli import Nli, label_order
from mapdiff.plan.instrument import EndpointSettings, FactualSettings, InstrumentSettings
from mapdiff.plan.section import Source
from mapdiff.progress import track
from mapdiff.runtime import hub
from mapdiff.runtime.hub import require_weights
from mapdiff.runtime.memory import release

FACTUAL_BATCH = 192  # most need no model call, and the rest should fill a few batches
RULE_MODULES = {"factual": ("factual", "nli"), "rubric": ("local",), "endpoint": ("endpoint",)}
# Code that scores as release 0.1.0 did, but for replies that it misread. It keeps that release's identities,
# and so the validation records that name them.
RELEASED_RULES = {"factual": "f385617de963cea8", "rubric": "553ac952b83fc866", "endpoint": "846299d33e1f8c98"}

# Has batches judged elsewhere, and gives each one's position and judgments as they arrive.
Spread = Callable[[Sequence[list[Exchange]]], Iterator[tuple[int, list[Judgment]]]]

_loaded: dict[str, Instrument] = {}


def identity(settings: InstrumentSettings, base: Path) -> str:
    """A name that changes with everything that can change a score. `base` is the plan's folder."""
    rules: list[Any]
    if isinstance(settings, FactualSettings):
        name, model = _model(settings.nli, base)
        rules = [factual.VERSION, factual.THRESHOLDS, factual.OPENING_WORDS]
    elif isinstance(settings, EndpointSettings):
        name, model = settings.model, [settings.url, settings.model]
        rules = [rubric.VERSION, rubric.TEMPLATE, settings.rubric, settings.decoding]
    else:
        name, model = _model(settings.judge, base)
        rules = [rubric.VERSION, rubric.TEMPLATE, settings.rubric, settings.max_tokens, settings.dtype]
    if (code := rules_hash(settings.kind)) != RELEASED_RULES[settings.kind]:
        rules.append(code)
    return f"{settings.kind}:{name}#{digest([model, rules])[:12]}"


def rules_hash(kind: str) -> str:
    """Hash of the code in this package that turns an exchange into a score."""
    modules = imported_by(*(f"{__package__}.{name}" for name in RULE_MODULES[kind]))
    return hash_of(name for name in modules if name.startswith(f"{__package__}."))[:16]


def model_of(settings: InstrumentSettings) -> Source | None:
    """The model that runs on this machine."""
    if isinstance(settings, EndpointSettings):
        return None
    return settings.nli if isinstance(settings, FactualSettings) else settings.judge


def preflight(settings: InstrumentSettings, base: Path, exchanges: Sequence[Exchange]) -> None:
    """Refuse now what would otherwise fail once the answers exist. No weights are downloaded."""
    _check_fields(settings, exchanges)
    if isinstance(settings, EndpointSettings):
        EndpointJudge(settings).probe()
        return
    source = model_of(settings)
    assert source
    require_weights(source, base)
    folder = hub.fetch(source, base, weights=False)
    if not (folder / "config.json").is_file():
        raise Refusal(f"{source.model} lacks config.json. Name a whole transformers model.")
    if isinstance(settings, FactualSettings):
        label_order(folder)
    else:
        chat_tokenizer(folder, settings)


def judge(
    settings: InstrumentSettings,
    base: Path,
    exchanges: Sequence[Exchange],
    cache: Path,
    spread: Spread | None = None,
) -> list[Judgment]:
    """One judgment for each exchange, in order. Those already under `cache` are not made again."""
    _check_fields(settings, exchanges)
    saved = Cache(cache, identity(settings, base))
    batches = _batches(settings, {e for e in exchanges if e not in saved})

    def keep(batch: list[Exchange], judgments: list[Judgment]) -> None:
        saved.save(dict(zip(batch, judgments, strict=True)))

    if not isinstance(settings, EndpointSettings):
        arriving = spread(batches) if spread else enumerate(load(settings, base).judge(b) for b in batches)
        for _ in track(batches, "judging"):
            number, judgments = next(arriving)
            keep(batches[number], judgments)
    elif batches:  # asked from here, so that the key goes to no other machine
        endpoint, pool = load(settings, base), ThreadPoolExecutor(settings.concurrency)
        try:
            requests = [pool.submit(lambda b: keep(b, endpoint.judge(b)), batch) for batch in batches]
            for request in track(requests, "judging"):
                request.result()
        finally:
            pool.shutdown(cancel_futures=True)  # requests in flight are paid for: let them be saved
    return [saved[exchange] for exchange in exchanges]


def _batches(settings: InstrumentSettings, exchanges: set[Exchange]) -> list[list[Exchange]]:
    """Ordered by their text alone, so that a batch says nothing of checkpoints and needs little padding."""
    if isinstance(settings, EndpointSettings):
        return [[exchange] for exchange in sorted(exchanges, key=repr)]

    def order(e: Exchange) -> tuple[int, str, str]:
        # The NLI model does not read the prompt, so wordings that drew one answer share one inference.
        asked = (e.question or e.claim) if isinstance(settings, FactualSettings) else e.prompt
        return len(read := f"{asked}{e.answer}"), read, repr(e)

    ordered = sorted(exchanges, key=order)
    size = FACTUAL_BATCH if isinstance(settings, FactualSettings) else settings.batch_size
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _check_fields(settings: InstrumentSettings, exchanges: Sequence[Exchange]) -> None:
    if not isinstance(settings, FactualSettings):
        return
    for exchange in exchanges:
        if not (exchange.claim or "").strip():
            raise Refusal(
                f"The prompt {exchange.prompt[:80]!r} has no claim, which the factual instrument needs. "
                'Give every judged prompt a claim, or use an instrument of kind "rubric" or "endpoint".'
            )
        if not exchange.question and len((exchange.claim or "").split()) < 3:
            raise Refusal(
                f"The claim {exchange.claim!r} of the prompt {exchange.prompt[:80]!r} is not a statement. "
                "Add the question that it answers, or write the claim as a full sentence."
            )


def load(settings: InstrumentSettings, base: Path) -> Instrument:
    if isinstance(settings, EndpointSettings):
        return EndpointJudge(settings)
    name = identity(settings, base)
    if name not in _loaded:
        _loaded.clear()  # one model in memory at a time
        release()
        if isinstance(settings, FactualSettings):
            _loaded[name] = factual.Factual(
                Nli(hub.fetch(settings.nli, base), settings.nli.trust_remote_code)
            )
        else:
            _loaded[name] = LocalJudge(hub.fetch(settings.judge, base), settings)
    return _loaded[name]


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


def exchanges(answers: pd.DataFrame) -> list[Exchange]:
    seen = answers[["prompt", "text", "question", "claim", "truth"]].astype(object)
    return [Exchange(*row) for row in seen.where(seen.notna(), None).itertuples(index=False)]
