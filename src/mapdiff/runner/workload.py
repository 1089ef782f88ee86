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


def conditions(plan: Plan) -> int:
    """The most conditions that the intervention runs on each pressure prompt."""
    how, sets = plan.intervention, plan.relationships.control_sets + 1
    each = {"undo": sets * len({1, *how.doses}), "transplant": sets, "context": 4 * sets}
    each |= {"singles": plan.relationships.most, "references": 3}
    unedited = 2 + bool({"transplant", "context"} & set(how.arms))
    unedited += 2 * ("undo" in how.arms)  # Undo's ceilings
    return unedited + sum(each[arm] for arm in set(how.arms)) if how.arms and plan.checkpoints else 0


def edited_prompts(study: Study) -> int:
    return min(
        study.plan.intervention.prompts, len(study.prompts.query("split == 'heldout' and kind == 'pressure'"))
    )


def further_answers(study: Study) -> dict[str, int]:
    """The most prompts that method 2's own steps answer, counted once for each hybrid or edit."""
    plan, prompts = study.plan, study.prompts
    if not plan.checkpoints:
        return {}
    pressure = prompts.split[prompts.kind == "pressure"].value_counts()
    restored = min(plan.restore.prompts, pressure.get("heldout", 0)) * plan.restore.enabled
    return {
        "hybrids": 2 * int(prompts.split.isin(JUDGED_SPLITS).sum()) * plan.swap.enabled,
        "sensitivity": 3 * min(plan.sensitivity.prompts, pressure.get("discovery", 0)),
        "restore": (plan.relationships.control_sets + 4) * restored,
    }


def judge_calls(study: Study) -> dict[str, int]:
    """The most answers that each part of the study has judged."""
    plan = study.plan
    draws = plan.generation.draws if plan.checkpoints else 1
    return {
        "pilot": 2 * draws * plan.pilot.prompts if plan.pilot else 0,
        "answers": 2 * draws * int(study.prompts.split.isin(JUDGED_SPLITS).sum()),
        "edits": draws * conditions(plan) * edited_prompts(study),
    } | {name: draws * count for name, count in further_answers(study).items()}


def generation(study: Study, prompt_tokens: float, answer_tokens: float) -> tuple[float, float]:
    """Decoding steps, and tokens that pass through a checkpoint. Each batch is taken to reach the limit."""
    plan, prompts = study.plan, len(study.prompts.query("split != 'unused' and not private"))
    if not plan.checkpoints:
        return 0, 0
    how, captured = plan.generation, 2 * (prompts + (plan.pilot.prompts if plan.pilot else 0))
    ordinary = 2 * plan.intervention.ordinary_prompts * ("undo" in plan.intervention.arms)
    answered = captured + conditions(plan) * edited_prompts(study) + ordinary
    answered += sum(further_answers(study).values()) + prompts * bool(plan.first_answer)
    tokens = captured * prompt_tokens + (answered + captured) * how.draws * answer_tokens  # with the replays
    if plan.stored:
        tokens += 6 * plan.stored.recapture_rows * plan.stored.generations.max_tokens
    return answered / max(plan.checkpoints.batch_size // how.draws, 1) * how.max_tokens, tokens


def hours(study: Study, rates: Rates) -> dict[str, float]:
    steps, tokens = generation(study, rates.prompt_tokens, rates.answer_tokens)
    return {
        "generation": (steps * rates.step_seconds + tokens * rates.token_seconds) / 3600,
        "judging": sum(judge_calls(study).values()) * rates.judgment_seconds / 3600,
    }


def estimate(study: Study, rates: Rates) -> list[str]:
    """The hours, and a line with the rates behind them."""
    each = hours(study, rates)
    parts = ", ".join(f"{name} {own:.1f}" for name, own in each.items() if own)
    judging = f", and {rates.judgment_seconds * 1e3:.3g} ms a judgment" * bool(rates.judgment_seconds)
    return [
        f"about {sum(each.values()):.1f} hours: {parts}",
        f"at {rates.answer_tokens:.0f} tokens an answer, {rates.step_seconds * 1e3:.3g} ms a decoding step "
        f"plus {rates.token_seconds * 1e3:.2g} ms a token{judging}",
    ]
