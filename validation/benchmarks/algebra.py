"""The maps and the screen at the width of a 7B model, against other libraries."""

import tracemalloc

import numpy as np
from himalaya import ridge as himalaya
from sklearn import linear_model

from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.search.screen import Screen
from mapdiff.stats.algebra import cuda_error
from mapdiff.stats.arrays import Array
from mapdiff.stats.ridge import FIRST_STEP, LAST_STEP
from mapdiff.stats.sae import Sae
from mapdiff.stats.states import CHECKPOINTS, States
from validation.benchmarks.bundles import simulate
from validation.benchmarks.figures import Figure, timed

WIDTH, FEATURES = 3584, 32768
PENALTIES = 10 ** (np.arange(FIRST_STEP, LAST_STEP + 1) / 2)


def maps(rows: int = 15_000, width: int = WIDTH) -> list[Figure]:
    """Benchmark the ridge fits. The peers get scaled float32 inputs, and pick one penalty for all targets."""
    total = rows + rows // 15
    cells, _, _ = simulate(total, width, 8 * width)
    arrays = [cells[f"{kind}_{c}"] for kind in Saes._fields for c in CHECKPOINTS]
    every = States(*[*arrays, np.arange(total), np.arange(total)])
    split = np.arange(rows), np.arange(rows, total)
    fit, tune = map(every.take, split)
    (pair, curve), ours = timed(lambda: fit_maps(fit, tune))
    x = {c: ((every.context(c) - pair.centre) / pair.scale).astype(np.float32) for c in CHECKPOINTS}

    def scikit_learn() -> None:
        for c in CHECKPOINTS:
            linear_model.RidgeCV(PENALTIES).fit(x[c][:rows], fit.answer(c))

    def with_himalaya() -> None:
        for c in CHECKPOINTS:
            solver_params = {"local_alpha": False, "n_alphas_batch": 1}
            model = himalaya.RidgeCV(PENALTIES, fit_intercept=True, cv=[split], solver_params=solver_params)
            model.fit(x[c], every.answer(c))

    peers = {"scikit-learn": timed(scikit_learn)[1], "himalaya": timed(with_himalaya)[1]}
    differences = []
    for c in CHECKPOINTS:
        reference = linear_model.Ridge(pair.penalty).fit(x[c][:rows].astype(float), fit.answer(c))
        expected = reference.predict(x[c][rows:])
        error = getattr(pair, c)(tune.context(c)) - expected
        differences.append(float(np.linalg.norm(error) / np.linalg.norm(expected - expected.mean(0))))
    return [
        Figure("seconds", ours),
        *(Figure(f"seconds of {name}", seconds) for name, seconds in peers.items()),
        Figure("penalties", len(curve), at_least=len(PENALTIES)),
        Figure("speed against the faster peer", min(peers.values()) / ours, at_least=3),
        Figure("relative difference from scikit-learn's float64 predictions", max(differences), at_most=1e-4),
    ]


def screen(features: int = FEATURES, width: int = WIDTH, count: int = 1000) -> list[Figure]:
    """Benchmark the search of E ΔM D for top pairs, all features live. The peer times only (E ΔM) @ D."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    nothing = np.zeros(features, np.float32)
    saes = Saes(
        *(
            Sae(normal(features, width), nothing, nothing, normal(features, width), normal(width))
            for _ in range(2)
        )
    )
    rows = Encoded(States(*[*normal(4, 48, width), np.arange(48), np.arange(48)]), saes)
    change = normal(width, width).astype(float)
    cuda_error()  # imports torch, which a run does once, and which tracing slows many times over
    tracemalloc.start()
    top, ours = timed(lambda: Screen(rows, 0.02).top(change, count))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    readers = (saes.answer.encoder / rows.answer_sd(np.arange(features))[:, None]).astype(np.float32)
    left = readers @ change.astype(np.float32)
    right = (saes.context.decoder * rows.context.mean(np.arange(features)).std(0)[:, None]).astype(np.float32)
    whole, plain = timed(lambda: left @ right.T)
    expected = np.flatnonzero(np.abs(whole, out=whole) >= top.score.min() * (1 - 1e-6))
    same = np.intersect1d(expected, top.answer_feature * features + top.context_feature)
    return [
        Figure("seconds", ours),
        Figure("seconds of the plain product", plain),
        Figure("share of the pairs searched", top.searched[0] / features**2, at_least=1),
        Figure(
            "share of the product's top pairs found", len(same) / max(len(expected), count), at_least=0.99
        ),
        Figure("time against the plain product", ours / plain, at_most=1.3),
        Figure("GB beyond the weights", peak / 1e9, at_most=2),
    ]
