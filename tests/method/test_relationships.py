from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from worlds import world

from mapdiff.method.features.codes import Encoded, Saes
from mapdiff.method.features.fitness import blind_spots, coverage
from mapdiff.method.maps.fit import fit_maps
from mapdiff.method.maps.shared import SharedMap
from mapdiff.method.search.candidates import choose
from mapdiff.method.search.screen import Screen, top_entries
from mapdiff.method.search.shortlist import Search, shortlist
from mapdiff.method.test import adjusted, slopes
from mapdiff.method.test.adjusted import widening
from mapdiff.method.test.diagnostics import describe
from mapdiff.method.test.slopes import PAIR
from mapdiff.plan.analysis import Relationships

seeds = st.integers(0, 2**32 - 1)
DELTA = 0.05


def measure(pairs, shared, fit, rows):
    return adjusted.with_adjusted(slopes.measure(pairs, rows, {}), pairs, shared, fit, rows)


def assess(pairs, evidence, states, delta):
    return adjusted.assess(pairs, evidence, states.items, states.families, delta)


class Study:
    """Discovery and the held-out test, on a simulated world."""

    def __init__(self, made, size=12):
        fit = made.split("fit")
        self.maps, _ = fit_maps(fit, made.split("tune"))
        self.shared, self.heldout = SharedMap(fit), made.encoded("heldout")
        self.fit = made.encoded("fit")
        search = Search(self.maps, self.shared, self.fit, made.encoded("discovery"))
        settings = Relationships(shortlist=size, half_splits=2, stable_rank=100, stable_share=0.8)
        self.shortlist = shortlist(search, settings, DELTA, seed=0)
        self.pairs = choose(self.shortlist, most=8, fewest=3)

    def test(self, pairs=None, rows=None):
        pairs, rows = self.pairs if pairs is None else pairs, rows or self.heldout
        evidence = measure(pairs, self.shared, self.fit, rows)
        tested = assess(pairs, evidence, rows.states, DELTA)
        return pairs[PAIR].join(tested).join(describe(pairs, rows, self.maps, evidence)).set_index(PAIR)


def every_pair(made, maps):
    return Screen(made.encoded("discovery"), 0.02).top(maps.operator_change, 1000)


@given(seeds, st.integers(1, 60), st.integers(1, 8))
def test_the_tiled_screen_equals_the_dense_one(seed, count, tile):
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(7, 3)), rng.normal(size=(6, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mapdiff.method.search.screen.TILE", tile)
        patch.setattr("mapdiff.method.search.screen.SCANNED_ROWS", 2)
        rows, columns, values = top_entries(left, right, count)
    dense = left @ right.T
    assert_array_equal(rows * 6 + columns, np.argsort(-np.abs(dense), axis=None)[:count])
    assert_allclose(values, dense[rows, columns])


def rescaled(sae, by):
    """The same SAE with each decoder row `by` times as long."""
    encoder, decoder = sae.encoder / by[:, None], sae.decoder * by[:, None]
    return replace(sae, encoder=encoder, bias=sae.bias / by, threshold=sae.threshold / by, decoder=decoder)


def test_the_ranking_and_the_test_ignore_how_decoders_are_scaled():
    made, rng = world(0, planted=2, answer_width=11), np.random.default_rng(0)
    scaled = replace(
        made, saes=Saes(*(rescaled(s, 10 ** rng.uniform(-1, 1, len(s.bias))) for s in made.saes))
    )
    studies = [Study(made), Study(scaled)]
    for study in studies:
        pairs, (context, answer) = study.pairs, study.heldout.saes
        j, k = pairs.context_feature.to_numpy(), pairs.answer_feature.to_numpy()
        assert_allclose(
            pairs.sensitivity, (answer.encoder @ study.maps.operator_change @ context.decoder.T)[k, j]
        )
    same = [*PAIR, "score", "stability", "p"]
    pd.testing.assert_frame_equal(*(study.shortlist[same] for study in studies))
    pd.testing.assert_frame_equal(*(study.test() for study in studies))


@pytest.mark.parametrize(
    "options", [{}, {"movement": 0}, {"answer_width": 9}, {"context_width": 7}, {"effect": -1.5}], ids=str
)
def test_planted_relationships_and_no_others_are_found_and_replicate(options):
    made = world(1, planted=2, **options)
    study = Study(made)
    table = study.test()
    assert set(table.index[table.replicated]) == set(made.planted)
    found = study.pairs.set_index(PAIR).loc[made.planted]
    assert found.stable.all()
    assert_allclose(found.sensitivity, options.get("effect", 1.5), atol=0.2)


def test_context_movement_alone_fools_the_raw_slope_and_not_the_test():
    raw, replicated = 0, 0
    for seed in range(12):
        table = Study(world(seed, planted=0, movement=0.6, context_width=6, answer_width=6)).test()
        raw += (table.raw_low * table.raw_high > 0).any()
        replicated += table.replicated.any()
    assert raw >= 10 and replicated == 0


def test_the_adjusted_slope_keeps_its_error_rate_when_the_shared_map_is_poorly_known():
    made = world(0, planted=0, movement=1.5, noise=1)
    fit, rows = made.split("fit").take(np.arange(40)), made.encoded("heldout")
    pairs = every_pair(made, fit_maps(fit, made.split("tune"))[0])[::2].assign(searched=1)
    evidence = measure(pairs, SharedMap(fit), Encoded(fit, rows.saes), rows)
    ignored = evidence | {"shared_variance": 0 * evidence["shared_variance"]}
    tables = (assess(pairs, e, rows.states, DELTA) for e in (evidence, ignored))
    counted, uncounted = ((t.adjusted_low * t.adjusted_high > 0).mean() for t in tables)
    assert counted < 0.12 and uncounted > 0.2


def test_a_relationship_below_the_gate_passes_on_preactivations_and_does_not_replicate():
    made = world(0, planted=2, below_gate=True)
    table = Study(made).test().loc[made.planted]
    assert table.passes.all() and not table.replicated.any()
    assert (table.gated == 0).all()


def test_a_relationship_with_the_opposite_sign_does_not_replicate():
    study = Study(world(0, planted=2))
    assert study.test().replicated.sum() == 2
    assert not study.test(study.pairs.assign(sensitivity=-study.pairs.sensitivity)).replicated.any()


def test_a_bystander_loses_its_slope_beside_the_feature_that_it_follows():
    made = world(0, planted=1, bystander=True, movement=0)
    study, [(driver, k)] = Study(made), made.planted
    pairs = every_pair(made, study.maps).query(f"answer_feature == {k} and context_feature in ({driver}, 15)")
    table = study.test(pairs)
    true, bystander = table.loc[driver, k], table.loc[15, k]
    assert bystander.raw_low > 0.3 and bystander.raw_alone_low < 0 < bystander.raw_alone_high
    assert true.raw_alone_low > 0.3 and true.pre_high < true.post_low
    assert true.stands_alone and not bystander.stands_alone


@pytest.mark.parametrize(("size", "others", "replicated"), [(1, 0, True), (1, 7, False), (0.1, 0, False)])
def test_a_marginal_relationship_needs_delta_and_must_survive_holm(size, others, replicated):
    x = np.tile([0.0, 2.0], 20)
    y = size * x * (0.3 + np.repeat([-0.5, 0.5] * 10, 2))
    change = np.column_stack([y, np.zeros((40, others))])
    evidence = dict.fromkeys(["raw", "adjusted", "gated"], change)
    evidence |= {"activation": np.tile(x[:, None], others + 1), "shared_variance": 0 * change}
    evidence["shared_degrees"] = 0 * change + 10
    evidence["twin"] = np.nan * change
    clusters = SimpleNamespace(items=np.arange(40) // 2, families=np.arange(40) // 2)
    table = assess(
        pd.DataFrame({"sensitivity": np.ones(others + 1), "searched": 100}), evidence, clusters, DELTA
    )
    assert 0.05 / 8 < table.p[0] < 0.05
    assert table.replicated.tolist() == [replicated] + [False] * others


@pytest.mark.parametrize("noise", [0, 1e-5])
def test_a_checkpoint_against_itself_has_no_relationship_even_with_rounding_noise(noise):
    made, rng = world(0, planted=0), np.random.default_rng(0)
    context, answer = (
        x + noise * rng.normal(size=x.shape) for x in (made.states.context_pre, made.states.answer_pre)
    )
    study = Study(replace(made, states=replace(made.states, context_post=context, answer_post=answer)))
    assert len(study.pairs) == (3 if noise else 0)
    assert not study.shortlist.passes.any() and not study.test().replicated.any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["context", "answer"])
def test_without_live_features_there_is_nothing_to_test(kind):
    made = world(0, planted=2)
    silent = replace(getattr(made.saes, kind), threshold=np.full(16, 1e9))
    study = Study(replace(made, saes=made.saes._replace(**{kind: silent})))
    assert study.shortlist.empty and study.test().empty
    assert coverage(study.pairs, study.maps, study.heldout)["relationships"] == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", ["none", "feature silent"])
def test_rows_on_which_a_feature_never_fires_say_nothing_about_it(rows):
    study = Study(world(0, planted=1))
    pairs, heldout = study.pairs[:1], study.heldout
    silent = heldout.context.mean(pairs.context_feature.to_numpy())[:, 0] == 0
    table = study.test(pairs, Encoded(heldout.states.take(silent & (rows != "none")), heldout.saes))
    assert table[["raw", "raw_high", "adjusted", "gated"]].isna().all(axis=None)
    assert table[["fires", "p", "replicated"]].to_numpy().tolist() == [[0, 1, False]]


def test_planted_pairs_cover_the_operator_term_and_others_do_not():
    study = Study(world(0, planted=2, movement=0))
    shares = coverage(study.shortlist[:2], study.maps, study.heldout)
    assert shares["context_sae"] > 0.99 and shares["both_saes"] > 0.8 and shares["relationships"] > 0.9
    assert coverage(study.shortlist[2:], study.maps, study.heldout)["relationships"] < 0.05


def test_pairs_picked_for_the_shared_maps_error_pass_unless_its_margin_is_widened():
    widened = plain = 0
    for seed in range(24):
        made = world(seed, planted=0, movement=1.5, noise=1)
        fit, discovery, heldout = (
            made.split("fit").take(np.arange(100)),
            *map(made.encoded, ("discovery", "heldout")),
        )
        pairs, shared = every_pair(made, fit_maps(fit, made.split("tune"))[0]), SharedMap(fit)

        def tested(pairs, rows, shared=shared):
            return assess(
                pairs,
                measure(pairs, shared, Encoded(shared.fit, rows.saes), rows),
                rows.states,
                DELTA,
            )

        picked = pairs.loc[tested(pairs, discovery).p.nsmallest(3).index]
        widened += tested(picked, heldout).passes.any()
        plain += tested(picked.assign(searched=1), heldout).passes.any()
    assert widened <= 1 and plain >= 5


def test_the_widening_is_bonferronis_over_the_search():
    assert widening(3, 3) == widening(1, 3) == 1
    assert widening(130_000, 3) * 2.128 == pytest.approx(4.945, abs=0.01)


def test_a_neighbours_echo_is_marked_and_a_neighbour_with_its_own_change_is_not():
    made = world(0, planted=1, movement=0)
    [(j, k)], sae = made.planted, made.saes.answer
    near, other = (k + 1) % 16, (k + 2) % 16
    encoder = sae.encoder.copy()
    encoder[[near, other]] += 0.5 * encoder[k]
    saes = made.saes._replace(answer=replace(sae, encoder=encoder, bias=-encoder @ sae.decoder_bias))
    own = made.saes.context.codes(made.states.context_post, np.array([j])) * sae.decoder[other]
    states = replace(made.states, answer_post=made.states.answer_post + 0.9 * own)
    study = Study(replace(made, saes=saes, states=states))
    echo = study.shortlist.set_index(PAIR).echo
    assert echo[j, near] and not echo[j, k] and not echo[j, other]
    assert (j, near) not in study.test().index


def test_an_answer_feature_that_only_post_fires_is_screened():
    made = world(0, planted=1, movement=0, effect=6)
    [(j, k)], sae = made.planted, made.saes.answer
    threshold = sae.threshold.copy()
    threshold[k] = sae.preactivations(made.states.answer_pre)[:, k].max()
    table = Study(replace(made, saes=made.saes._replace(answer=replace(sae, threshold=threshold)))).test()
    assert table.replicated[j, k]


@pytest.mark.parametrize("kind", ["context", "answer", None])
def test_an_sae_without_the_changed_feature_has_a_blind_spot(kind):
    made = world(0, planted=1, movement=0)
    maps, saes = fit_maps(made.split("fit"), made.split("tune"))[0], made.saes
    if kind:
        sae, feature = getattr(saes, kind), made.planted[0][kind == "answer"]
        saes = saes._replace(**{kind: replace(sae, threshold=np.where(np.arange(16) == feature, 1e9, 0.0))})
    kept = blind_spots(maps, Encoded(made.split("heldout"), saes))
    assert {name for name, share in kept.items() if share < 0.5} == ({f"{kind}_direction"} if kind else set())


def test_where_nothing_changed_there_is_no_direction_to_miss():
    study = Study(world(0, planted=0, movement=0))
    assert np.isnan(list(blind_spots(study.maps, study.heldout).values())).all()


def test_a_large_change_lends_no_relationship_to_other_pairs_of_its_answer_feature():
    made = world(0, planted=2, context_width=8, answer_width=5)
    study = Study(made, size=40)
    side_effect = study.shortlist.set_index(PAIR).loc[7, 4]
    assert (4, 4) in made.planted and side_effect.p < 0.05 and side_effect.echo
