"""The states of `Pair.capture`, along answers that are already known."""

from collections.abc import Mapping

from mapdiff.models.pair import Pair
from mapdiff.models.pooling import mean_of_draws
from mapdiff.models.prefix import Tokens
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS


def replayed(
    pair: Pair, prompts: Tokens, answers: Mapping[str, Tokens], steering: Mapping[str, Array], crossed: bool
) -> dict[str, Array]:
    """From each arm's `answers` [n · draws]. With `crossed`, each checkpoint reads the other's too."""
    draws = pair.generation.draws
    models = pair.checkpoints | pair.arms_between(steering)
    prefixes = {
        arm: models[arm].prefill(prompts, for_replay=True) for arm in (*CHECKPOINTS, "twin") if arm in answers
    }
    if "hybrid" in answers:
        read = models["post"].prefill(prompts)
        prefixes |= {arm: models[arm].prefill_after(read) for arm in ("hybrid", "steered_hybrid")}

    cells = {f"answer_{arm}": (arm, arm) for arm in answers}
    if crossed:
        cells |= {f"answer_{c}_on_{text}_text": (c, text) for c, text in (CHECKPOINTS, CHECKPOINTS[::-1])}
    arrays = {}
    for name, (arm, text) in cells.items():
        prefix = prefixes[arm]
        trace = models[arm].replay(prefix, pair.rows(prefix), answers[text])
        arrays[name] = mean_of_draws(pair.pool(trace, prefix)[0], draws)
        if arm == text and arm in CHECKPOINTS:
            first_tokens, _ = pair.pool(trace, prefix, pair.generation.first_tokens)
            arrays[f"first_tokens_{arm}"] = mean_of_draws(first_tokens, draws)
            arrays[f"context_{arm}"] = trace.context[::draws]
    return arrays
