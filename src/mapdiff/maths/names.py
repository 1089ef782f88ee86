"""Names for features: a few n-grams or metadata values that predict where a feature fires."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy import sparse

from mapdiff.maths.arrays import Array

LONGEST, LONGEST_SHOWN = 3, 8  # words in an n-gram
START = "^"
FEWEST_ITEMS = 6  # a term of fewer items says nothing about new ones
MOST_TERMS = 20_000
LEAST_GAIN = 0.01  # the share of the firing's variance that a further term must explain
_WORD = re.compile(r"\w+(?:['’]\w+)*|[?!]")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+")


def ngrams(text: str, longest: int = LONGEST) -> set[str]:
    """Lower-case word n-grams within a sentence. Those that open the text also appear after `START`."""
    first, *rest = map(_WORD.findall, _SENTENCE_END.split(text.casefold().strip()))
    return {
        " ".join(words[i : i + n])
        for words in ([START, *first], *rest)
        for n in range(1, longest + 1)
        for i in range(len(words) - n + 1)
    } - {START}


def typical(rows: Sequence[set[str]], inside: Array, most: int = 5) -> list[str]:
    """Terms that describe the rows `inside`: each covers many that are still left, and few outside."""
    left = [own for own, member in zip(rows, inside, strict=True) if member]
    everywhere, within = (Counter(term for own in some for term in own) for some in (rows, left))
    precision = {term: count / (everywhere[term] + 1) for term, count in within.items()}
    found: list[str] = []
    while len(found) < most:
        counts = Counter(term for own in left for term in own if precision[term] >= 0.5 or not found)
        best = max(
            sorted(counts), key=lambda term: counts[term] * (precision[term] - inside.mean()), default=None
        )
        if best is None or (found and counts[best] < 2):
            break
        found.append(best)
        left = [own for own in left if best not in own]
    return found


def widened(term: str, texts: Iterable[str]) -> str:
    """The longest n-gram around `term` that all the `texts` share. Templates make it a long one."""
    common = set.intersection(*(ngrams(text, LONGEST_SHOWN) for text in texts))
    around = (own for own in common if f" {term} " in f" {own} " and (START in own) == (START in term))
    return max(around, key=lambda own: (len(own), own), default=term)


def shown(term: str) -> str:
    """An n-gram in quotes, or a `key: value` as it is."""
    term = re.sub(r"(?<=\w) ([?!])", r"\1", term)
    if term.startswith(f"{START} "):
        return f"opening “{term[2:]}”"
    return term if ": " in term else f"“{term}”"


def vocabulary(
    rows: Sequence[Collection[str]], items: Array, most: int, fewest: int = FEWEST_ITEMS
) -> list[str]:
    """The `most` terms that occur in the most items. The longer come first among equals."""
    counts = Counter(
        term for term, _ in {(term, item) for own, item in zip(rows, items, strict=True) for term in own}
    )
    common = (term for term, count in counts.items() if count >= fewest)
    return sorted(common, key=lambda term: (-counts[term], -len(term), term))[:most]


def presence(rows: Sequence[Collection[str]], terms: Sequence[str]) -> sparse.csr_array:
    """[n, terms], with a one where a row has a term."""
    column = {term: number for number, term in enumerate(terms)}
    found = [sorted(column[term] for term in own if term in column) for own in rows]
    indices, starts = np.array([i for own in found for i in own], int), np.cumsum([0, *map(len, found)])
    return sparse.csr_array((np.ones(len(indices)), indices, starts), (len(rows), len(terms)))


def fit_name(terms: sparse.csr_array, fires: Array, most: int) -> tuple[list[int], Array]:
    """Forward selection of at most `most` columns that raise the chance of `fires` [n], and their weights.

    It is least squares with the two classes weighted equally, as in the AUC. Unweighted, the name of a rare
    feature would cover only the few rows on which it is surest.
    """
    if fires.all() or not fires.any():
        return [], np.empty(0)
    root = np.sqrt(np.where(fires, 0.5 / fires.sum(), 0.5 / (~fires).sum()))
    x, y = sparse.diags_array(root) @ terms, root * (2 * fires - 1)
    basis, chosen, left, spread = root[:, None], list[int](), y, root @ x * (1 - root @ x)
    for _ in range(most):
        gains = np.where(spread > 1e-9, np.maximum(left @ x, 0) ** 2 / np.maximum(spread, 1e-9), 0)
        if gains.max(initial=0) <= LEAST_GAIN:
            break
        chosen.append(int(gains.round(9).argmax()))
        unit = x[:, chosen[-1:]].toarray()[:, 0]
        unit -= basis @ (unit @ basis)
        unit /= np.linalg.norm(unit)
        basis, spread, left = (
            np.column_stack([basis, unit]),
            spread - (unit @ x) ** 2,
            left - unit * (unit @ left),
        )
    return chosen, np.linalg.lstsq(np.column_stack([x[:, chosen].toarray(), root]), y)[0][:-1]


def auc(score: Array, fires: Array) -> float:
    """The area under the ROC curve, with ties counted as half. NaN if `fires` is constant."""
    hits, misses = score[fires], np.sort(score[~fires])
    if not (len(hits) and len(misses)):
        return np.nan
    below = np.searchsorted(misses, hits, "left") + np.searchsorted(misses, hits, "right")
    return float(below.mean() / (2 * len(misses)))
