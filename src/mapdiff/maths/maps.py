"""The pair of context-to-answer maps."""

from dataclasses import dataclass
from functools import cached_property

from mapdiff.maths.algebra import mapped
from mapdiff.maths.arrays import Array
from mapdiff.maths.ridge import AffineMap, RidgePath, tune_penalty
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.maths.whitening import WhitenedContexts


@dataclass(frozen=True)
class MapPair:
    """Ridge maps a ≈ M c + b for pre and post. They share one input scale and penalty, so as to compare."""

    pre: AffineMap
    post: AffineMap
    centre: Array  # μ, the mean pre context of the fit rows, [c]
    scale: Array  # [c]
    penalty: float

    @cached_property
    def operator_change(self) -> Array:
        """ΔM, [a, c]."""
        return self.post.weight - self.pre.weight

    def predict_change(self, states: States) -> Array:
        return self.post(states.context_post) - self.pre(states.context_pre)

    def operator_term(self, states: States) -> Array:
        """ΔM (c_pre − μ), [n, a]."""
        return mapped(states.context_pre - self.centre, self.operator_change)

    def along(self, readers: Array) -> "MapPair":
        """The maps projected onto the directions `readers` [m, a], so that they predict `readers @ a`."""
        pre, post = (AffineMap(readers @ m.weight, readers @ m.bias) for m in (self.pre, self.post))
        return MapPair(pre, post, self.centre, self.scale, self.penalty)


def fit_maps(
    fit: States, tune: States, contexts: WhitenedContexts | None = None
) -> tuple[MapPair, dict[float, float]]:
    """Fit both maps at the ridge penalty with the least error on `tune`; also return each penalty's error.

    `contexts` is a cached `WhitenedContexts(fit)`.
    """
    contexts = contexts or WhitenedContexts(fit)
    paths = {c: RidgePath(contexts.inputs[c], fit.answer(c)) for c in CHECKPOINTS}
    errors = [paths[c].error(tune.context(c), tune.answer(c)) for c in CHECKPOINTS]
    penalty, curve = tune_penalty(lambda penalty: sum(error(penalty) for error in errors) / 2)
    pre, post = (paths[c].at(penalty) for c in CHECKPOINTS)
    return MapPair(pre, post, contexts.inputs["pre"].mean, contexts.scale, penalty), curve
