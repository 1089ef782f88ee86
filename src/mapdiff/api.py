"""The Python API: fit, decompose, screen and test on arrays, without a study's seals and gates."""

import warnings
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mapdiff.data.api_arguments import as_behavior_change, as_labels, as_numbers, as_sae, same_width
from mapdiff.errors import Refusal, naming_options
from mapdiff.method.features.codes import Encoded, FeatureSets, Saes
from mapdiff.method.maps import fit as map_pairs
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.maps.terms import five_terms
from mapdiff.method.search.candidates import choose
from mapdiff.method.search.pressure import change_features
from mapdiff.method.search.shortlist import NOTHING_AIMED, Search, shortlist
from mapdiff.method.test import adjusted
from mapdiff.method.test.diagnostics import describe
from mapdiff.method.test.slopes import PAIR, measure
from mapdiff.plan.analysis import Claims, Relationships
from mapdiff.saes import formats
from mapdiff.stats import states as state_rows
from mapdiff.stats.arrays import Array
from mapdiff.stats.decomposition import summarise
from mapdiff.stats.ridge import AffineMap
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import FEWEST_ITEMS

if TYPE_CHECKING:
    from mapdiff.notebook.results import Results

_PLAN = Relationships()
_DELTA = Claims().relationships_replicate.value


class States(state_rows.States):
    """Both checkpoints' states on the same n prompts, with each prompt's item and family.

    Contexts are [n, c] and answers [n, a]. Anything that NumPy can read as finite numbers will do.
    """

    def __init__(
        self,
        context_pre: ArrayLike,
        context_post: ArrayLike,
        answer_pre: ArrayLike,
        answer_post: ArrayLike,
        items: ArrayLike,
        families: ArrayLike,
    ) -> None:
        given = (context_pre, context_post, answer_pre, answer_post)
        names = [member.name for member in fields(self)]
        arrays = [as_numbers(name, values, 2) for name, values in zip(names, given, strict=False)]
        arrays += [as_labels("items", items), as_labels("families", families)]
        if len({len(array) for array in arrays}) > 1:
            counts = ", ".join(f"{name} {len(array)}" for name, array in zip(names, arrays, strict=True))
            raise Refusal(f"The numbers of rows differ: {counts}. Give one row a prompt, in one order.")
        super().__init__(*arrays)
        for kind, (pre, post) in {"context": arrays[:2], "answer": arrays[2:4]}.items():
            same_width(f"{kind}_post", post.shape[1], f"{kind}_pre", pre.shape[1])

    def take(self, rows: ArrayLike) -> "States":
        """The rows selected by a boolean mask or by integer positions."""
        return States(*(getattr(self, member.name)[np.asarray(rows)] for member in fields(self)))

    def __repr__(self) -> str:
        widths = f"widths {self.context_pre.shape[1]} and {self.answer_pre.shape[1]}"
        return f"States({len(self)} rows, {len(set(self.items))} items, {widths})"


@dataclass(frozen=True, eq=False)
class Maps:
    """a ≈ M c + b for each checkpoint, from `fit_maps`."""

    _pair: map_pairs.MapPair = field(repr=False)
    _fit: States = field(repr=False)
    _tune: States = field(repr=False)

    @property
    def pre(self) -> AffineMap:
        """The pre checkpoint's map, with `weight` [a, c] and `bias` [a]. Call it on contexts [n, c]."""
        return self._pair.pre

    @property
    def post(self) -> AffineMap:
        """The post checkpoint's map, with `weight` [a, c] and `bias` [a]. Call it on contexts [n, c]."""
        return self._pair.post

    @property
    def operator_change(self) -> Array:
        """ΔM = M_post − M_pre, [a, c]."""
        return self._pair.operator_change

    @property
    def penalty(self) -> float:
        """The ridge penalty of both maps."""
        return self._pair.penalty


@dataclass(frozen=True, eq=False)
class Decomposition:
    """Five `terms`, each [n, a], that sum to Δa, and a `table` of their norms and shares."""

    terms: dict[str, Array] = field(repr=False)
    table: pd.DataFrame


@dataclass(frozen=True, eq=False)
class Candidates:
    """The relationships that `screen` chose, with everything that their test needs."""

    _pairs: pd.DataFrame
    _maps: Maps
    _discovery: States
    _fit: Encoded
    _shared: SharedMap
    _delta: float

    @property
    def table(self) -> pd.DataFrame:
        """A row for each relationship. It is a copy: editing it does not change what is tested."""
        return self._pairs.copy()

    def __repr__(self) -> str:
        return f"Candidates(\n{self._pairs[[*PAIR, 'sensitivity', 'chosen_as']]}\n)"


def load_sae(folder: str | PathLike[str]) -> Sae:
    """Read an SAE's folder, in any format that a study accepts."""
    return formats.load_sae(Path(folder).expanduser())


def open_run(folder: str | PathLike[str], study: str | PathLike[str] | None = None) -> "Results":
    """Open a run or an exploration. `study` is the folder from which a run's plan names local models."""
    from mapdiff.notebook.results import Results

    return Results(Path(folder).expanduser(), Path(study).expanduser() if study else None)


def confirm(
    folder: str | PathLike[str], prompts: str | PathLike[str], finding: int | None = None
) -> pd.DataFrame:
    """Test an exploration's findings, or one, on a file of new prompts. A row has each one's `verdict`."""
    from mapdiff.explore import confirm as confirming
    from mapdiff.explore.folder import Folder

    with naming_options():
        return confirming.confirm(
            Folder(Path(folder).expanduser()), Path(prompts).expanduser(), finding
        ).results


def fit_maps(fit: States, tune: States) -> Maps:
    """Fit both maps by ridge on `fit`, with one input scale and the one penalty that is best on `tune`."""
    _check_split("fit", fit)
    _check_split("tune", tune, fit=fit)
    return Maps(map_pairs.fit_maps(fit, tune)[0], fit, tune)


def decompose(maps: Maps, states: States) -> Decomposition:
    """Split each row's Δa into its context, intercept, operator, interaction and residual terms."""
    _check_states("states", states, maps._fit)
    terms = five_terms(maps._pair, states)
    return Decomposition(terms, summarise(terms, states.clusters))


def screen(
    maps: Maps,
    discovery: States,
    context_sae: Sae,
    answer_sae: Sae,
    *,
    behavior_change: ArrayLike | None = None,
    most: int = _PLAN.most,
    delta: float = _DELTA,
    seed: int = 0,
) -> Candidates:
    """Choose at most `most` (context feature, answer feature) pairs whose linear relationship changed.

    `behavior_change` is post minus pre score for each discovery row, NaN where there is none. With it, a
    third of the places go to pairs whose answer feature tracks behavior. `delta` is the smallest standardised
    slope of interest, here and in the held-out test.
    """
    _check_split("discovery", discovery, fit=maps._fit, tune=maps._tune)
    if not (most >= 1 and 0 <= delta < np.inf and seed >= 0):
        raise Refusal(f"Give most ≥ 1, a finite delta ≥ 0 and seed ≥ 0, not {most}, {delta} and {seed}.")
    saes = Saes(
        as_sae("context_sae", context_sae, discovery.context_pre.shape[1]),
        as_sae("answer_sae", answer_sae, discovery.answer_pre.shape[1]),
    )
    rows = Encoded(discovery, saes)
    aimed = NOTHING_AIMED
    if (change := as_behavior_change(behavior_change, len(discovery))) is not None:
        floor = _PLAN.firing_floor.value
        aimed = FeatureSets(
            rows.context.live(floor), change_features(rows, rows.answer.live_on_either(floor), change)
        )
    search = Search(maps._pair, SharedMap(maps._fit), Encoded(maps._fit, saes), rows, aimed=aimed)
    shortlisted = shortlist(search, _PLAN, delta, seed)
    # With no places to keep for other kinds of pair, one context feature may take them all.
    pairs = choose(shortlisted, most=most, fewest=min(_PLAN.fewest, most), most_a_feature=most)
    return Candidates(
        pairs.drop(columns=["writing", "elsewhere"]), maps, discovery, search.fit, search.shared, delta
    )


def test_relationships(candidates: Candidates, heldout: States) -> pd.DataFrame:
    """Test the candidates on held-out items and families. One row a pair; `replicated` is the outcome.

    With states alone, a replication shows only that the best linear maps differ. A steering vector can do
    that.
    """
    maps = candidates._maps
    pairs = candidates._pairs
    used = {"fit": maps._fit, "tune": maps._tune, "discovery": candidates._discovery}
    _check_split("heldout", heldout, **used)
    for name, states in used.items():
        _check_apart("families", "heldout", heldout, name, states)
    rows = Encoded(heldout, candidates._fit.saes)
    evidence = adjusted.with_adjusted(
        measure(pairs, rows, {}), pairs, candidates._shared, candidates._fit, rows
    )
    table = adjusted.assess(pairs, evidence, heldout.items, heldout.families, candidates._delta)
    have = adjusted.rows_per_dimension(maps._fit)
    need = _PLAN.rows_per_dimension.value
    if have < need:
        table["replicated"] = False
        warnings.warn(
            f"The test needs {need:g} pooled fit rows a context dimension, and has {have:.2f}, so nothing "
            "counts as replicated. Fit the maps on more rows.",
            stacklevel=2,
        )
    described = describe(pairs, rows, maps._pair, evidence)
    return pairs[[*PAIR, "sensitivity", "chosen_as"]].join([table, described])


# Or pytest would run it as a test in every test file that imports it.
test_relationships.__test__ = False  # type: ignore[attr-defined]


def _check_states(name: str, states: Any, fit: States | None) -> None:
    if not isinstance(states, States):
        raise Refusal(f"{name} is a {type(states).__name__}. Give a mapdiff.States.")
    for array in ("context_pre", "answer_pre") if fit else ():
        same_width(f"{name}.{array}", getattr(states, array).shape[1], "fit", getattr(fit, array).shape[1])


def _check_split(name: str, states: States, **earlier: States) -> None:
    _check_states(name, states, earlier.get("fit"))
    if (count := len(set(states.items))) < FEWEST_ITEMS:
        raise Refusal(f"{name} has {count} items. Give it at least {FEWEST_ITEMS}.")
    for other, rows in earlier.items():
        _check_apart("items", name, states, other, rows)


def _check_apart(labels: str, name: str, states: States, other: str, rows: States) -> None:
    if both := np.intersect1d(getattr(states, labels), getattr(rows, labels)).tolist():
        raise Refusal(
            f"{name} shares {labels} with {other}: {len(both)}, such as {both[0]!r}. "
            "Keep each of them on one side, or the results will look better than they are."
        )
