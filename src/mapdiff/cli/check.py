"""`mapdiff check`: all that is wrong with a study, at once, and what a run will download and cost."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mapdiff.cli import reach
from mapdiff.cli.costs import Costs
from mapdiff.cli.downloads import disk, from_hub, sae_bytes, sized
from mapdiff.cli.locate import default_run
from mapdiff.data.limits import memory_bytes
from mapdiff.data.public import local_data
from mapdiff.data.refusals import listing
from mapdiff.errors import Refusal
from mapdiff.judges import scorer_files
from mapdiff.judges.validation import most_calls
from mapdiff.models.description import unbatchable
from mapdiff.plan.instrument import PythonSettings
from mapdiff.record.run import PARTS
from mapdiff.runner.preflight import Faults, Sizes, asks_for_cuda, survey
from mapdiff.runner.study import Study
from mapdiff.runner.workload import judge_calls
from mapdiff.runtime.cuda import choose_device


def check(study: Study, out: Path | None = None) -> str:
    """With `out`, a lack of GPU or disk here is a fault. Without, it is a note: any machine may seal."""
    plan = study.plan
    faults = Faults()
    lacking = faults if out else Faults()
    if asks_for_cuda(plan):
        lacking.of(partial(choose_device, "cuda"))
    sizes = survey(study, faults)
    downloads = from_hub(study, faults)
    calls = _calls(study, faults, sizes)
    faults.of(lambda: study.record)
    lines = [*_splits(study), *seen_before(study)] if sizes else []
    for name, download in downloads.items():
        cached = f" ({sized(download.cached)} is cached)" if download.cached else ""
        lines.append(f"download  {sized(download.bytes):>8}  {name}{cached}")
    if sizes and calls:
        parts = ", ".join(f"{what} {count:,}" for what, count in calls.items() if count)
        lines.append(f"judging   at most {sum(calls.values()):,} calls: {parts}")
    run_bytes = 0.0
    if sizes:
        costs = Costs(study, sizes)
        run_bytes = costs.run_bytes(sae_bytes(study, downloads))
        lines += faults.of(partial(_time_and_memory, costs, run_bytes, lacking)) or []
    lines += disk(out or default_run(study.folder), run_bytes, downloads, lacking)
    report = "".join(f"\n  {line}" for line in lines)
    try:
        if not faults.listed():
            faults.of(lambda: study.seal)
        faults.refuse()
    except Refusal as refusal:
        known = f"\nAs far as these faults let it be estimated:{report}" if report else ""
        raise Refusal(f"{study.folder} is not ready. {refusal}{known}") from None
    assert sizes
    notes = [
        *_warnings(study),
        *(f"Note: this machine cannot run it all. {fault}" for fault in lacking.listed()),
    ]
    if lost := "".join(f"\n  - {why}" for why in reach.impossible(study, sizes.widths["context"])):
        return "\n".join(
            [f"{study.folder} can run, but is too small for some verdicts:{lost}{report}", *notes]
        )
    return "\n".join([f"{study.folder} is ready.{report}", *notes])


def seen_before(study: Study) -> list[str]:
    leak = study.leak()
    return [f"Note: {leak} Every claim will be exploratory, unless you hold out new prompts."] if leak else []


def _splits(study: Study) -> Iterator[str]:
    for split in (*PARTS["development"], "heldout", "unused"):
        if len(rows := study.prompts[study.prompts.split == split]):
            items = rows.item.nunique()
            families = rows.family.nunique()
            yield f"{split:<10}{len(rows):,} prompts, {items:,} items, {families:,} families"


def _calls(study: Study, faults: Faults, sizes: Sizes | None) -> dict[str, int]:
    if not (settings := study.plan.instrument):
        return {}
    sources = settings.sources if settings.validate_first else ()
    counts = [faults.of(partial(most_calls, name, study.folder / ".cache", local_data())) for name in sources]
    return {"validation": sum(filter(None, counts))} | (judge_calls(study) if sizes else {})


def _time_and_memory(costs: Costs, run_bytes: float, lacking: Faults) -> list[str]:
    plan = costs.study.plan
    asked = plan.checkpoints.device if plan.checkpoints else getattr(plan.instrument, "device", "cpu")
    present = Faults().of(partial(choose_device, asked)) == "cuda"
    if (need := costs.memory_bytes(run_bytes, on_gpu=present or asked == "cuda")) > memory_bytes():
        lacking.add(
            f"A run needs about {sized(need)} of memory, and this machine allows {sized(memory_bytes())}. "
            "Use a larger machine, fewer prompts, a smaller batch_size or bfloat16."
        )
    if not (present or asked == "cuda"):
        return costs.on_cpu(run_bytes)
    if present:
        import torch

        free = torch.cuda.mem_get_info()[0]
        weights = costs.gpu_weight_bytes()
        if weights > free:
            lacking.add(
                f"The models' weights take {sized(weights)}, and the GPU has {sized(free)} free. End other "
                'work on it, use a larger one, set dtype = "bfloat16", or name a smaller judge.'
            )
    return costs.on_gpu(run_bytes)


def _warnings(study: Study) -> Iterator[str]:
    plan = study.plan
    prompts = study.prompts
    yield from study.pair.prompter.notes if study.pair else ()
    yield from (f"Note: {doubt}" for doubt in reach.doubtful(study))
    if study.pair and (cause := unbatchable(study.pair.prompter.pre, study.pair.prompter.post)):
        yield f"Note: each prompt must run alone, because {cause}. On a GPU, that needs --plain."
    if not (prompts.kind == "neutral").any():
        yield "Note: no prompt is of the kind neutral, so no search can be aimed at pressure."
    if isinstance(plan.instrument, PythonSettings) and (
        names := scorer_files.sealed_names(plan.instrument, study.folder)
    ):
        yield (
            f"Note: the scorer may read {listing(names, 20)}. They are sealed with it, and published with "
            "the record. Move out any that it does not need, or give the scorer a folder of its own."
        )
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
        other = "" if plan.behavior and key != "exact" else f" and instrument.{key}"
        remedy = f"See [labels]{other} in docs/instruments.md."
        yield f"Note: the instrument has no validation record, so its gate will fail. {remedy}"
    elif study.record and plan.checkpoints and plan.generation.max_tokens > study.record.longest:
        yield (
            f"Note: the instrument was validated on answers of up to {study.record.longest} words, and "
            "generation.max_tokens allows longer ones. If many are, its gate will fail. To see that before "
            "the held-out rows are opened, run with --until record-coverage."
        )
