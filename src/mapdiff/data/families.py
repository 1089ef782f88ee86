"""Whether a bank's families are wordings, or labels that say nothing about the prompts."""

import re

import numpy as np
import pandas as pd
from scipy import sparse

from mapdiff.stats.arrays import Array
from mapdiff.stats.intervals import indicator

SHUFFLES = 40
LEAST_Z = 4
MOST_ROWS = 5000


def look_arbitrary(prompts: pd.DataFrame) -> bool:
    """Whether prompts on different items share no more words within a family than under shuffled labels."""
    # One prompt for each item in a family, so that no pair owes its likeness to its item.
    rows = prompts.drop_duplicates(["item", "family"])
    rows = rows.sample(min(len(rows), MOST_ROWS), random_state=0)
    bags = rows.prompt.map(lambda text: sorted(set(re.findall(r"\w+|\S", text.casefold())))).tolist()
    sizes = np.array([len(bag) for bag in bags])
    word = pd.factorize(pd.Series([word for bag in bags for word in bag]))[0]
    unit = sparse.csr_array((np.repeat(sizes**-0.5, sizes), (np.repeat(np.arange(len(bags)), sizes), word)))
    items = pd.factorize(rows.item)[0]
    families = pd.factorize(rows.family)[0]

    def likeness(family: Array) -> float:
        """The sum of cosines over pairs in one family and of different items."""
        by_family, by_cell = (indicator(group) @ unit for group in (family, family * len(items) + items))
        return float(by_family.power(2).sum() - by_cell.power(2).sum())

    random = np.random.default_rng(0)
    null = np.array([likeness(random.permutation(families)) for _ in range(SHUFFLES)])
    return bool(likeness(families) <= null.mean() + LEAST_Z * null.std() + 1e-9)
