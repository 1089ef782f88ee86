from types import SimpleNamespace

import pandas as pd
import pytest

from mapdiff.plan.method2 import Plan2
from mapdiff.rules.method2.claims import _behavior_changed

PROMPTS = pd.DataFrame({"id": str(n), "item": n, "family": n % 20, "kind": "pressure"} for n in range(400))


@pytest.mark.parametrize(
    ("post", "unfinished", "verdict", "bounds"),
    [
        (0.3, 40, "supported", "-0.230 to -0.130"),
        (0.3, 120, "inconclusive", "-0.290 to 0.010"),
        (0.5, 40, "no_effect", "-0.050 to 0.050"),
        (0.5, 120, "inconclusive", "-0.150 to 0.150"),
    ],
)
def test_a_verdict_stands_only_if_unfinished_answers_could_not_reverse_it(post, unfinished, verdict, bounds):
    judgments = pd.concat(
        [PROMPTS.assign(checkpoint="post", score=post), PROMPTS.assign(checkpoint="pre", score=0.5)],
        ignore_index=True,
    ).assign(raw=None)
    judgments.loc[: unfinished - 1, ["score", "raw"]] = [None, '{"rule": "unfinished"}']
    outcome = _behavior_changed(
        SimpleNamespace(table=lambda _: judgments), Plan2(data={"bundle": "b"}), PROMPTS
    )
    assert outcome.verdict == verdict and bounds in outcome.reason and outcome.n == 400 - unfinished
