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


def intervention_conditions(plan: Plan) -> int:
    """The most conditions on a pressure prompt: Undo's with its rival, and each relationship's own patch."""
    arms = plan.intervention.arms
    if not (arms and plan.checkpoints):
        return 0
    return (CONDITIONS + 1 if "undo" in arms else 1) + (plan.relationships.most if "singles" in arms else 0)


def further_answers(study: Study) -> dict[str, int]:
    """The most prompts that the twin, the hybrids and the edits answer, counted once for each."""
    plan = study.plan
    prompts = study.prompts
    if not plan.checkpoints:
        return {}
    pressure = prompts.split[prompts.kind == "pressure"].value_counts()
    heldout = int(pressure.get("heldout", 0))
    arms = plan.twin.enabled * (1 + 2 * plan.swap.enabled)
    complete_edits = ("undo" in plan.intervention.arms) + plan.restore.enabled
    return {
        "twin and hybrids": arms * int(prompts.split.isin(JUDGED_SPLITS).sum()),
        "sensitivity": 2 * complete_edits * min(plan.sensitivity.prompts, int(pressure.get("discovery", 0))),
        "edits": intervention_conditions(plan) * min(plan.intervention.prompts, heldout),
        "restore": CONDITIONS * plan.restore.enabled * min(plan.restore.prompts, heldout),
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
    # Replays and pre's pass beside a patch are teacher-forced, and the twin and the hybrids read the prompt
    # again.
    forced = captured + further["edits"]
    read = captured + further["twin and hybrids"] * 2 / 3
    tokens = read * prompt_tokens + (answered + forced) * draws * answer_tokens
    tokens += 4 * plan.twin.enabled * plan.twin.prompts * (prompt_tokens + answer_tokens)
    if plan.stored:
        tokens += 6 * plan.stored.recapture_rows * plan.stored.generations.max_tokens
    return answered / max(plan.checkpoints.batch_size // draws, 1) * plan.generation.max_tokens, tokens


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
