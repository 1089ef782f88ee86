"""Semi-synthetic studies: a real run's context states, with answers from one shared map plus residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.features.saes import load_saes
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.splits import labels
from mapdiff.plan.analysis import Relationships
from mapdiff.record.prompts import PROMPTS
from mapdiff.record.run import PARTS, Run
from mapdiff.stats.arrays import Array
from mapdiff.stats.states import CHECKPOINTS, States
from validation.memory import CELLS
from validation.worlds import slope_on

HIDDEN = 256
PLANTED = 3

Splits = dict[str, States]


@dataclass(frozen=True)
class RealContexts:
    splits: Splits
    saes: Saes

    @cached_property
    def shared(self) -> SharedMap:
        return SharedMap(self.splits["fit"])

    def linear(self, rng: np.random.Generator) -> Splits:
        return {name: self.shared.simulate(states, rng) for name, states in self.splits.items()}

    def blind(self, rng: np.random.Generator) -> Splits:
        """A null in which post's answers follow pre's contexts, and so ignore the context movement."""
        return {
            name: replace(
                self.shared.simulate(replace(states, context_post=states.context_pre), rng),
                context_post=states.context_post,
            )
            for name, states in self.splits.items()
        }

    def nonlinear(self, rng: np.random.Generator, share: float) -> Splits:
        """A null in which both checkpoints' answers also include one random ReLU network of the contexts.

        The network's nonlinear part has `share` times the variance of the shared map's output.
        """
        fit = self.splits["fit"]
        pooled = np.vstack([fit.context(c) for c in CHECKPOINTS]).astype(float)
        centre = pooled.mean(0)
        inputs = rng.normal(size=(pooled.shape[1], HIDDEN)) / pooled.std(0)[:, None]
        inputs /= ((pooled - centre) @ inputs).std(0)
        signal = (
            np.vstack([fit.context(c) - fit.context(c).mean(0) for c in CHECKPOINTS]) @ self.shared.weight.T
        )
        outputs = signal[rng.permutation(len(signal))[:HIDDEN]]  # so it writes where real answers vary

        def network(contexts: Array) -> Array:
            return np.maximum((contexts - centre) @ inputs, 0) @ outputs

        alone = replace(fit, answer_pre=network(fit.context_pre), answer_post=network(fit.context_post))
        best = SharedMap(alone)
        size = np.sqrt(share * signal.var(0).sum() / best.residuals.var(0).sum())

        def bend(states: States, c: str) -> Array:
            linear = (states.context(c) - fit.context(c).mean(0)) @ best.weight.T + alone.answer(c).mean(0)
            return states.answer(c) + size * (network(states.context(c)) - linear)

        return {
            name: replace(states, answer_pre=bend(states, "pre"), answer_post=bend(states, "post"))
            for name, states in self.linear(rng).items()
        }

    def relationships(
        self, splits: Splits, rng: np.random.Generator, effect: float
    ) -> tuple[pd.DataFrame, Callable[[Array], Array]]:
        """Random pairs with slopes of `effect` sds, and what they add to the answers for given contexts.

        Slopes are positive, since lowering an inactive answer feature would not change its code.
        """
        floor = Relationships().firing_floor.value
        rows = Encoded(splits["discovery"], self.saes)
        j, k = (
            rng.choice(codes.live(floor), PLANTED, replace=False) for codes in (rows.context, rows.answer)
        )
        mean = rows.context.mean(j)
        slope = effect * rows.answer_sd(k) / mean.std(0)
        gain = slope / slope_on(mean, rows.context.post[:, j].toarray())
        writers = gain[:, None] * self.saes.answer.unit_writers(k)
        truth = pd.DataFrame({"context_feature": j, "answer_feature": k, "slope": slope})
        return truth, lambda contexts: self.saes.context.codes(contexts, j) @ writers


def real_contexts(run: Run) -> RealContexts:
    prompts = run.table(PROMPTS)
    splits: Splits = {}
    for part, names in PARTS.items():
        rows = prompts[prompts.split.isin(names)]
        arrays = run.arrays(f"states/{part}.safetensors")
        states = States(*[*(arrays[name] for name in CELLS), *labels(rows)])
        answered = np.isfinite(states.answer_change[:, 0])
        splits |= {name: states.take(answered & (rows.split == name).to_numpy(bool)) for name in names}
    return RealContexts(splits, load_saes(run))
