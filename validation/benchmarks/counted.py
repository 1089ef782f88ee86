"""`python -m validation.benchmarks.counted FILE ARGUMENTS`: mapdiff, counting its multiplications."""

import atexit
import runpy
import sys
from pathlib import Path
from typing import Any

from mapdiff.stats import algebra

if __name__ == "__main__":
    tally = Path(sys.argv.pop(1))
    counts: list[int] = []
    offer_to_gpu = algebra._on_device  # every large operation is offered, with its size

    def count(multiplications: int, *more: Any) -> Any:
        counts.append(multiplications)
        return offer_to_gpu(multiplications, *more)

    algebra._on_device = count
    atexit.register(lambda: tally.write_text(str(sum(counts))))
    runpy.run_module("mapdiff", run_name="__main__")
