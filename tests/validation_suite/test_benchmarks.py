"""The benchmarks at toy sizes: their checks on results must hold, and their timings are ignored."""

import numpy as np
import pandas as pd
import pytest

from validation.benchmarks import algebra, running
from validation.benchmarks.figures import Figure
from validation.benchmarks.running import SCHEMA, missed


def unmet(figures):
    table = SCHEMA.validate(pd.DataFrame(figures).assign(benchmark="toy"))
    return [name for name in table.name[missed(table)] if not name.startswith(("speed", "time"))]


def test_a_figure_outside_its_target_or_unmeasured_is_a_miss():
    figures = [
        Figure("low", 1, at_least=2),
        Figure("high", 3, at_most=2),
        Figure("unknown", np.nan, at_most=1),
    ]
    assert unmet([*figures, Figure("met", 2, 2, 2), Figure("plain", 5)]) == ["low", "high", "unknown"]


def test_a_miss_is_always_shown_and_fails_only_a_strict_run(tmp_path, monkeypatch, capsys):
    def bench(value, *flags):
        monkeypatch.setattr(running, "apart", lambda *_: [Figure("speed", value, at_least=2)])
        monkeypatch.setattr("sys.argv", ["bench", str(tmp_path), "swap", *flags])
        running.main()
        return capsys.readouterr().out

    assert "MISSED" in bench(1) and "MISSED" not in bench(3, "--strict")
    with pytest.raises(SystemExit, match="1"):
        bench(1, "--strict")


def test_the_maps_and_the_screen_agree_with_their_peers():
    assert unmet([*algebra.maps(300, 32), *algebra.screen(256, 32, 50)]) == []
