"""How many answers a study generates and judges, and how long that takes at given rates."""

from typing import NamedTuple

from mapdiff.plan.schema import Plan
from mapdiff.record.run import JUDGED_SPLITS
from mapdiff.runner.study import Study


class Rates(NamedTuple):
    """`mapdiff check` assumes these, and the smoke test measures them."""

    prompt_tokens: float  # of the mean prompt
    answer_tokens: float  # of the mean answer
    step_seconds: float  # of a decoding step, for any batch: a GPU waits on Python and kernel launches
    token_seconds: float  # on top of that, for each token that passes through a checkpoint
    judgment_seconds: float


# The conditions under which post answers an edited prompt: unedited, the edit, two controls and the complete
# edit.
CONDITIONS = 5


def _pressure_prompts(study: Study, split: str, most: int) -> int:
    prompts = study.prompts
    return min(most, int(((prompts.kind == "pressure") & (prompts.split == split)).sum()))


def further_answers(study: Study) -> dict[str, int]:
    """The most prompts that the twin, the hybrids and the edits answer, counted once for each."""
    plan = study.plan
    if not plan.checkpoints:
        return {}
    settings = plan.intervention
    has_undo = "undo" in settings.arms
    arms = plan.twin.enabled * (1 + 2 * plan.swap.enabled)
    tried = _pressure_prompts(study, "discovery", plan.sensitivity.prompts)
    edited = _pressure_prompts(study, "heldout", settings.prompts)
    conditions = CONDITIONS + 1 if has_undo else bool(settings.arms)  # with Undo's rival, or unedited alone
    singles = plan.relationships.most * ("singles" in settings.arms) * min(settings.single_prompts, edited)
    return {
        "twin and hybrids": arms * int(study.prompts.split.isin(JUDGED_SPLITS).sum()),
        "sensitivity": 2 * (has_undo + plan.restore.enabled) * tried,
        "edits": conditions * edited + singles,
        "restore": CONDITIONS
        * plan.restore.enabled
        * _pressure_prompts(study, "heldout", plan.restore.prompts),
    }


def judge_calls(study: Study) -> dict[str, int]:
    """The most answers that each part of the study has judged."""
    plan = study.plan
    draws = plan.generation.draws if plan.checkpoints else 1
    return {
        "pilot": 2 * draws * plan.pilot.prompts if plan.pilot else 0,
        "answers": 2 * draws * int(study.prompts.split.isin(JUDGED_SPLITS).sum()),
    } | {name: draws * count for name, count in further_answers(study).items()}


def generation(study: Study, prompt_tokens: float, answer_tokens: float) -> tuple[float, float]:
    """Decoding steps, and tokens that pass through a checkpoint. Each batch is taken to reach the limit."""
    plan = study.plan
    if not plan.checkpoints:
        return 0, 0
    draws = plan.generation.draws
    prompts = len(study.prompts.query("split != 'unused' and not private"))
    captured = 2 * (prompts + (plan.pilot.prompts if plan.pilot else 0))
    registered_edits = ("undo" in plan.intervention.arms) + plan.restore.enabled
    ordinary = 4 * registered_edits * plan.intervention.ordinary_prompts  # on discovery and held-out rows
    further = further_answers(study)
    answered = captured + ordinary + sum(further.values()) + prompts * bool(plan.first_answer)
    patched = further["edits"]
    if "undo" in plan.intervention.arms:  # its gate and its ordinary tasks
        patched += 2 * _pressure_prompts(study, "discovery", plan.sensitivity.prompts)
        patched += 4 * plan.intervention.ordinary_prompts
    answered += patched  # pre runs beside post, step by step
    # Each checkpoint replays the other's answer, and the twin and the hybrids read the prompt again.
    read = captured + further["twin and hybrids"] * 2 / 3
    tokens = read * prompt_tokens + (answered + captured) * draws * answer_tokens
    tokens += 4 * plan.twin.enabled * plan.twin.prompts * (prompt_tokens + answer_tokens)
    if plan.stored:
        tokens += 6 * plan.stored.recapture_rows * plan.stored.generations.max_tokens
    return answered / max(plan.checkpoints.batch_size // draws, 1) * plan.generation.max_tokens, tokens


def afresh_batch_size(plan: Plan) -> int:
    """Stored rows may have longer answers than the study's own, and a batch of them holds no more tokens."""
    assert plan.checkpoints and plan.stored
    shrinkage = min(plan.generation.max_tokens / plan.stored.generations.max_tokens, 1)
    return max(int(plan.checkpoints.batch_size * shrinkage), 1)


def afresh_hours(plan: Plan, rates: Rates) -> float:
    """For capturing the stored rows again: both checkpoints answer, and replay each other's answer."""
    assert plan.stored
    answers = 2 * plan.stored.rows
    steps = answers / afresh_batch_size(plan) * plan.stored.generations.max_tokens
    tokens = answers * (rates.prompt_tokens + 2 * rates.answer_tokens)
    return (steps * rates.step_seconds + tokens * rates.token_seconds) / 3600


def hours(study: Study, rates: Rates) -> dict[str, float]:
    steps, tokens = generation(study, rates.prompt_tokens, rates.answer_tokens)
    return {
        "generation": (steps * rates.step_seconds + tokens * rates.token_seconds) / 3600,
        "judging": sum(judge_calls(study).values()) * rates.judgment_seconds / 3600,
    }


def estimate(study: Study, rates: Rates) -> list[str]:
    """The hours, and a line with the rates behind them."""
    by_work = hours(study, rates)
    parts = ", ".join(f"{name} {time:.1f}" for name, time in by_work.items() if time)
    judging = f", and {rates.judgment_seconds * 1e3:.3g} ms a judgment" * bool(rates.judgment_seconds)
    return [
        f"about {sum(by_work.values()):.1f} hours: {parts}",
        f"at {rates.answer_tokens:.0f} tokens an answer, {rates.step_seconds * 1e3:.3g} ms a decoding step "
        f"plus {rates.token_seconds * 1e3:.2g} ms a token{judging}",
    ]
