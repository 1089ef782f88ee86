"""`mapdiff check`: all that is wrong with a study, at once, and what a run will download and cost."""

import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mapdiff.commands import reach
from mapdiff.commands.costs import Costs, judge_calls
from mapdiff.commands.locate import default_run
from mapdiff.engine.preflight import KINDS, Faults, Sizes, asks_for_cuda, survey
from mapdiff.engine.study import Study
from mapdiff.errors import Refusal
from mapdiff.inputs.limits import memory_bytes
from mapdiff.inputs.public import local_data
from mapdiff.instruments.dispatch import model_of
from mapdiff.instruments.validation import most_calls
from mapdiff.plan.instrument import PythonSettings
from mapdiff.plan.section import Source, Stored
from mapdiff.prereg import exposure
from mapdiff.prereg.history import HISTORY_FILE
from mapdiff.runtime import hub, remote
from mapdiff.runtime.cuda import choose_device
from mapdiff.runtime.hub import as_stored, model_files, sae_files
from mapdiff.store.ledger import Ledger
from mapdiff.store.run import PARTS


class Download(NamedTuple):
    bytes: int
    cached: int


def check(study: Study, out: Path | None = None) -> str:
    """With `out`, a lack of GPU or disk here is a fault. Without, it is a note: any machine may seal."""
    plan, faults = study.plan, Faults()
    lacking = faults if out else Faults()
    if asks_for_cuda(plan):
        lacking.of(partial(choose_device, "cuda"))
    sizes, downloads = survey(study, faults), _downloads(study, faults)
    calls = _calls(study, faults, sizes)
    faults.of(lambda: study.record)
    lines = [*_splits(study), *seen_before(study)] if sizes else []
    lines += (
        f"download  {_size(own.bytes):>8}  {name}" + f" ({_size(own.cached)} is cached)" * bool(own.cached)
        for name, own in downloads.items()
    )
    if sizes and calls:
        parts = ", ".join(f"{what} {count:,}" for what, count in calls.items() if count)
        lines.append(f"judging   at most {sum(calls.values()):,} calls: {parts}")
    run_bytes = 0.0
    if sizes:
        costs = Costs(study, sizes)
        run_bytes = costs.run_bytes(_sae_bytes(study, downloads))
        lines += faults.of(partial(_time_and_memory, costs, run_bytes, sum(calls.values()), lacking)) or []
    lines += _disk(out or default_run(study.folder), run_bytes, downloads, lacking)
    report = "".join(f"\n  {line}" for line in lines)
    try:
        if not faults.listed():
            faults.of(lambda: study.seal)
        faults.refuse()
    except Refusal as refusal:
        known = f"\nAs far as these faults let it be estimated:{report}" * bool(report)
        raise Refusal(f"{study.folder} is not ready. {refusal}{known}") from None
    assert sizes
    notes = [
        *_warnings(study),
        *(f"Note: this machine cannot run it all. {f}" for f in lacking.listed()),
    ]
    if lost := "".join(f"\n  - {why}" for why in reach.impossible(study, sizes.widths["context"])):
        return "\n".join(
            [f"{study.folder} can run, but is too small for some verdicts:{lost}{report}", *notes]
        )
    return "\n".join([f"{study.folder} is ready.{report}", *notes])


def seen_before(study: Study) -> list[str]:
    leak = exposure.overlap(Ledger(study.folder / HISTORY_FILE), study.prompts)
    return [f"Note: {leak} Every claim will be exploratory, unless you hold out new prompts."] if leak else []


def _splits(study: Study) -> Iterator[str]:
    for split in (*PARTS["development"], "heldout", "unused"):
        if len(rows := study.prompts[study.prompts.split == split]):
            items, families = rows.item.nunique(), rows.family.nunique()
            yield f"{split:<10}{len(rows):,} prompts, {items:,} items, {families:,} families"


def _downloads(study: Study, faults: Faults) -> dict[str, Download]:
    """What comes from the hub. Only names and sizes are asked for."""
    plan = study.plan

    def measure(where: Source | Stored, names: list[str]) -> Download | None:
        stored, is_sae = as_stored(where), where in (plan.saes.context, plan.saes.answer)
        if hub.local_folder(where, study.folder):
            # A capture that is missing from a folder is for the import to judge, if it may capture afresh.
            if not is_sae and names and plan.stored and plan.stored.on_failure == "stop":
                hub.fetch_files(stored, names, study.folder)
            return None
        needed = (
            model_files(where)
            if isinstance(where, Source)
            else sae_files(where, study.layer)
            if is_sae
            else names
        )
        sizes, folder = remote.sizes(stored, needed), remote.cached(stored)
        return Download(sum(sizes.values()), sum(n for name, n in sizes.items() if (folder / name).is_file()))

    models = [plan.checkpoints.pre, plan.checkpoints.post] if plan.checkpoints else []
    others = filter(None, [model_of(plan.instrument) if plan.instrument else None, plan.saes.embedder])
    wanted: list[tuple[Source | Stored, list[str]]] = [(model, []) for model in (*models, *others)]
    found = (
        (where, faults.of(partial(measure, where, names))) for where, names in [*wanted, *study.downloads()]
    )
    return {_label(where): download for where, download in found if download}


def _label(where: Source | Stored) -> str:
    return f"{hub.name_of(where)}@{(where.revision or '')[:8]}"


def _sae_bytes(study: Study, downloads: dict[str, Download]) -> int:
    total = 0
    for kind in KINDS:
        sae = getattr(study.plan.saes, kind)
        if isinstance(sae, Stored) and _label(sae) in downloads:
            total += downloads[_label(sae)].bytes
        elif folder := Faults().of(
            partial(hub.local_folder, sae, study.folder)
            if isinstance(sae, Stored)
            else partial(study.supplied_sae, kind)
        ):
            total += sum(path.stat().st_size for path in hub.local_sae_files(folder, study.layer).values())
    return total


def _calls(study: Study, faults: Faults, sizes: Sizes | None) -> dict[str, int]:
    if not (settings := study.plan.instrument):
        return {}
    sources = settings.sources if settings.validate_first else ()
    counts = [faults.of(partial(most_calls, name, study.folder / ".cache", local_data())) for name in sources]
    return {"validation": sum(filter(None, counts))} | (judge_calls(study) if sizes else {})


def _time_and_memory(costs: Costs, run_bytes: float, judged: int, lacking: Faults) -> list[str]:
    plan = costs.study.plan
    asked = plan.checkpoints.device if plan.checkpoints else getattr(plan.instrument, "device", "cpu")
    present = Faults().of(partial(choose_device, asked)) == "cuda"
    if (need := costs.memory_bytes(run_bytes, on_gpu=present or asked == "cuda")) > memory_bytes():
        lacking.add(
            f"A run needs about {_size(need)} of memory, and this machine allows {_size(memory_bytes())}. "
            "Use a larger machine, fewer prompts, a smaller batch_size or bfloat16."
        )
    if not (present or asked == "cuda"):
        return costs.on_cpu(run_bytes)
    if present:
        import torch

        free, weights = torch.cuda.mem_get_info()[0], costs.gpu_weight_bytes()
        if weights > free:
            lacking.add(
                f"The models' weights take {_size(weights)}, and the GPU has {_size(free)} free. End other "
                'work on it, use a larger one, set dtype = "bfloat16", or name a smaller judge.'
            )
    return costs.on_gpu(run_bytes, judged)


def _disk(out: Path, run_bytes: float, downloads: dict[str, Download], lacking: Faults) -> Iterator[str]:
    from huggingface_hub import constants

    # While a stage ends, its shards lie beside its files. A resumed run already holds a part.
    held = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    needs = [
        (
            "downloads",
            Path(constants.HF_HUB_CACHE),
            sum(own.bytes - own.cached for own in downloads.values()),
        ),
        ("the run", out, max(1.5 * run_bytes - held, 0)),
    ]
    taken: Counter[int] = Counter()
    for what, folder, size in needs:
        if not size:
            continue
        there = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
        free, volume = shutil.disk_usage(there).free, there.stat().st_dev
        taken[volume] += int(size)
        yield f"disk      {_size(size):>8}  for {what}, in {folder} ({_size(free)} free)"
        if taken[volume] > free:
            lacking.add(
                f"The disk of {folder} has {_size(free)} free, and needs {_size(taken[volume])}. Free some "
                "space, or use another volume: VOLUME= for make, or HF_HUB_CACHE and --out."
            )


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _warnings(study: Study) -> Iterator[str]:
    plan, prompts = study.plan, study.prompts
    yield from study.pair.prompter.notes if study.pair else ()
    yield from (f"Note: {doubt}" for doubt in reach.doubtful(study))
    if plan.method > 1 and not (prompts.kind == "neutral").any():
        yield "Note: no prompt is of the kind neutral, so no search can be aimed at pressure."
    if not (plan.instrument or study.judgments):
        yield "Note: there is no [instrument] and no judgments file, so the behavioral claims will not run."
    elif plan.labels:
        yield f"Note: the run will wait before the freeze for labels on {plan.labels.rows} answers."
    elif not (
        study.record
        or plan.data.exact_scores
        or plan.exact_by_definition
        or getattr(plan.instrument, "validate_first", False)
    ):
        key = "exact" if isinstance(plan.instrument, PythonSettings) else "validate_first"
        remedy = f"See [labels] and instrument.{key} in docs/instruments.md."
        yield f"Note: the instrument has no validation record, so its gate will fail. {remedy}"
