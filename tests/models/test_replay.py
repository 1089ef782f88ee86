"""States along known answers, against those that generation recorded."""

from dataclasses import replace

import pytest
from numpy.testing import assert_allclose

from mapdiff.method.arms.parts import BETWEEN
from mapdiff.models.pair import unpadded
from mapdiff.models.replay import replayed

PROMPTS = [[1, 40, 9], [1, 50, 0, 60], [1, 50, *range(70, 82)]]
IDS = list("abc")


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("arms", [(), BETWEEN[:1], BETWEEN])
def test_every_arm_replays_to_the_states_of_its_draws(saved, pair_in, arms, plain):
    pair = replace(pair_in(saved("llama"), generation={"temperature": 1, "draws": 2}), plain=plain)
    steering = pair.fit_steering(IDS, PROMPTS, hybrid="hybrid" in arms) if arms else {}
    captured = pair.capture(IDS, PROMPTS, steering)
    answers = {
        arm: [unpadded(draw) for draws in captured[f"tokens_{arm}"] for draw in draws]
        for arm in ("pre", "post", *arms)
    }
    states = replayed(pair, PROMPTS, answers, steering, crossed=True)
    assert states.keys() == {name for name in captured if not name.startswith(("tokens", "sinks"))}
    for name, array in states.items():
        assert_allclose(array, captured[name], atol=2e-3)
