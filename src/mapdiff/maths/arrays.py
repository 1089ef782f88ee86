"""Array names shared by the package.

Shapes use fixed letters: n rows, c context width, a answer width, d either width,
J context features, K answer features, F either number of features.
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


def centred(x: Array) -> Array:
    """`x` less the mean of its rows, in float64. It may have no rows."""
    return x - x.sum(0, dtype=float) / max(len(x), 1)
