"""What large studies rely on: float32, a device, and memory that follows the rows."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import linalg

from mapdiff.method.features.codes import Saes
from mapdiff.method.maps import fit as gates
from mapdiff.stats import algebra
from validation.memory import Memory
from validation.worlds import Recipe, simulate

STAGES = (
    *("maps", "map-fit", "nulls", "reconstruction", "decompose", "screen", "candidates"),
    *("account", "readouts"),
    *("heldout-decompose", "relationships", "shared-map-control", "state-baselines", "baselines"),
)
TABLES = (
    *("penalty", "operator_nulls", "terms", "shortlist", "relationships", "coverage"),
    *("shared_map_control", "state_baselines", "baselines", "account_curve"),
)
RECIPE = Recipe(movement=0.3, planted=2, effect=1, drive=0.1, size=0.5)


def analyse(world, stages=STAGES):
    run = Memory(
        world,
        0,
        maps={"null_draws": 2, "control_studies": 1},
        relationships={"control_sets": 2, "shortlist": 20, "half_splits": 1},
        account={"context_features": 2, "answer_features": 2},
    )
    return run.run(*stages)


@pytest.fixture(scope="module")
def exact():
    run = analyse(simulate(RECIPE, 0))
    assert run.table("tables/relationships.csv").replicated.sum() >= 2
    return run


def assert_same(actual, expected, tolerance):
    for name in (f"tables/{name}.csv" for name in TABLES):
        tables = (run.table(name).filter(regex="^(?!.*(top1|mrr))") for run in (actual, expected))
        assert_frame_equal(*tables, rtol=tolerance, atol=tolerance, check_dtype=False, obj=name)


def test_float32_as_used_for_wide_states_gives_float64s_results(exact, monkeypatch):
    monkeypatch.setattr(algebra, "WIDE", 16)
    actual = analyse(simulate(RECIPE, 0))
    assert_same(actual, exact, 1e-3)
    with pytest.raises(AssertionError):
        assert_same(actual, exact, 1e-10)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_algebra_gives_the_same_results_on_a_torch_device(exact, monkeypatch, device):
    used, solve = [], torch.cholesky_solve
    monkeypatch.setattr(algebra, "WORTH_MOVING", 1e5)
    monkeypatch.setattr(algebra, "_device", lambda: device)
    monkeypatch.setattr(torch, "cholesky_solve", lambda b, a: used.append(a.device.type) or solve(b, a))
    assert_same(analyse(simulate(RECIPE, 0)), exact, 1e-5)
    assert set(used) == {device}


def test_a_full_device_leaves_the_work_to_the_cpu(monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(algebra, "WORTH_MOVING", 0)
    monkeypatch.setattr(algebra, "_device", lambda: "cpu")
    monkeypatch.setattr(torch, "tensor", full)
    assert_allclose(algebra.solve(np.eye(2), 1, np.ones((2, 1))), 0.5)


@pytest.mark.parametrize("rank", [0, 3, 300])
def test_the_top_singular_values_of_a_wide_matrix_are_found_by_iteration(monkeypatch, rank):
    monkeypatch.setattr(algebra, "WIDE", 16)
    left, right = np.random.default_rng(0).normal(size=(2, 300, rank)).astype(np.float32)
    expected = linalg.svdvals(left @ right.T)[:10]
    assert_allclose(algebra.top_singular_values(left @ right.T, 10), expected, atol=1e-4 * expected[0])


@pytest.mark.parametrize(("retrieved", "passes"), [(1, False), (3, True)])
def test_the_map_gate_holds_retrieval_against_the_pools_chance_level(retrieved, passes):
    row = np.arange(40 * 1024)
    prompts = pd.DataFrame({"id": row, "item": row, "family": row % 41})
    figures = {"error": 0.0, "spread": 1.0, "rank": np.where(row % 1024 < retrieved, 1, 9)}
    rows = pd.DataFrame({"id": row, "checkpoint": "pre", "predictor": "map", **figures})
    *_, (what, _, _, passed) = gates._map_fitness(SimpleNamespace(table=lambda _: rows), prompts)
    assert (what, passed) == ("pre map, top-1 retrieval", passes)


def peak_bytes(world):
    tracemalloc.start()
    try:
        analyse(world, [*(name for name in STAGES if "control" not in name), "semantics"])
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_grows_no_faster_than_the_rows():
    few, many = (peak_bytes(simulate(replace(RECIPE, size=size), 0)) for size in (1, 5))
    assert many < 5.5 * few


def test_no_table_of_rows_by_features_is_held_dense(monkeypatch):
    """Each added feature fires on a few rows, so leaving out the dead ones would not be enough."""
    monkeypatch.setattr("mapdiff.stats.arrays.BLOCK_ENTRIES", 2**16)
    monkeypatch.setattr("mapdiff.stats.sae.BLOCK_ROWS", 32)
    world, rng, added = simulate(RECIPE, 0), np.random.default_rng(0), 50_000

    def widened(sae, states):
        readers = rng.normal(size=(added, states.shape[1])).astype(np.float32)
        bias = -np.sort(states @ readers.T, axis=0)[-5]
        more = {"encoder": readers, "bias": bias, "threshold": 0 * bias, "decoder": 1e-3 * readers}
        return replace(sae, **{name: np.concatenate([getattr(sae, name), x]) for name, x in more.items()})

    saes = Saes(*map(widened, world.saes, (world.states.context_pre, world.states.answer_pre)))
    weights = 4 * added * world.states.context_pre.shape[1] * 4
    assert (
        peak_bytes(replace(world, saes=saes)) - weights
        < 4 * added * (world.prompts.split == "discovery").sum()
    )
