import numpy as np
import pytest
import torch

from mapdiff.errors import Refusal
from mapdiff.method.patch.conditions import Condition
from mapdiff.method.patch.generate import _require_dose
from mapdiff.models.dose import added
from mapdiff.models.edit import Edit


@pytest.mark.parametrize("norm", [0.01, 0.06, 1, 30])
def test_a_small_edit_arrives_whole_in_bfloat16(norm):
    random = torch.Generator().manual_seed(0)
    states = (1.5 * torch.randn(4, 3, 3584, generator=random)).bfloat16()
    vectors = norm * torch.nn.functional.normalize(torch.randn(4, 1, 3584, generator=random), dim=2)
    kept, naive = (
        ((edited.float() - states.float()) * vectors).sum(2) / norm**2
        for edited in (added(states, vectors), (states + vectors).bfloat16())
    )
    assert (kept - 1).abs().max() < 0.03 and (naive.mean() < 0.6) == (norm < 1)
    assert torch.equal(added(states[:1], vectors[:1]), added(states, vectors)[:1])
    assert torch.equal(added(states, 0 * vectors), states)


def test_a_dose_that_does_not_arrive_stops_the_run():
    condition = Condition("restore", Edit(np.ones((2, 4)), onward=False))
    _require_dose(condition, 0.95 * condition.edit.vectors)
    with pytest.raises(Refusal, match="40% of the edit 'restore'"):
        _require_dose(condition, 0.4 * condition.edit.vectors)
