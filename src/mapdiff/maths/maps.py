"""The pair of context-to-answer maps."""

from dataclasses import dataclass
from functools import cached_property

from mapdiff.maths.algebra import product
from mapdiff.maths.arrays import Array
from mapdiff.maths.ridge import AffineMap, RidgePath, tune_penalty
from mapdiff.maths.states import CHECKPOINTS, States
from mapdiff.maths.whitening import WhitenedContexts


@dataclass(frozen=True)
class MapPair:
    """a ≈ M c + b for each checkpoint. They share a scale and a penalty: separate ones make a difference."""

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
        return product(states.context_pre - self.centre, self.operator_change.T)

    def along(self, readers: Array) -> "MapPair":
        """The maps to `readers @ a`."""
        pre, post = (AffineMap(readers @ m.weight, readers @ m.bias) for m in (self.pre, self.post))
        return MapPair(pre, post, self.centre, self.scale, self.penalty)


def fit_maps(
    fit: States, tune: States, contexts: WhitenedContexts | None = None
) -> tuple[MapPair, dict[float, float]]:
    """The maps at the penalty with the least joint error on `tune`, and each penalty's mean error.

    `contexts` are those of `fit`, if they are at hand.
    """
    contexts = contexts or WhitenedContexts(fit)
    paths = {c: RidgePath(contexts.inputs[c], fit.answer(c)) for c in CHECKPOINTS}
    errors = [paths[c].error(tune.context(c), tune.answer(c)) for c in CHECKPOINTS]
    penalty, curve = tune_penalty(lambda penalty: sum(error(penalty) for error in errors) / 2)
    pre, post = (paths[c].at(penalty) for c in CHECKPOINTS)
    return MapPair(pre, post, contexts.inputs["pre"].mean, contexts.scale, penalty), curve
