import numpy as np
import pandas as pd
import pytest

from mapdiff.explore.layers import curve

PROMPTS = pd.DataFrame({"item": [f"i{n}" for n in range(400)], "half": ["search", "test"] * 200})


@pytest.mark.parametrize(
    ("signal", "noise", "given", "chosen"),
    [
        ([0, 1, 1, 1], [0, 2, 0.5, 0], None, 20),
        ([0.001, 1, 1, 1], [0, 0.5, 0.5, 0.5], None, 10),
        ([0, 0, 0, 1], [0, 0, 0, 1], None, 30),
        ([0, 1, 1, 1], [0, 2, 0.5, 0], 0, 0),
    ],
    ids=[
        "the best but the last",
        "the first that the change has reached",
        "the last if no other",
        "as given",
    ],
)
def test_the_layer_is_where_the_context_predicts_the_change(signal, noise, given, chosen):
    contexts, before, scatter = np.random.default_rng(0).normal(size=(3, 400, 1, 6)).repeat(4, 2)
    after = before + np.c_[signal] * contexts + np.c_[noise] * scatter
    arrays = {"context_pre": contexts, "answer_pre": before, "same_text_post": after}
    table = curve(PROMPTS, arrays, [0, 10, 20, 30], given)
    assert table.layer[table.chosen].item() == chosen
    assert table.r2[3] == pytest.approx(1 / (1 + noise[3] ** 2), abs=0.08)
