"""Describing a set of texts by a few terms: word n-grams, or metadata values."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

import numpy as np
import regex
from scipy import sparse

from mapdiff.stats.arrays import Array

LONGEST = 3  # words in an n-gram
LONGEST_SHOWN = 8
START = "^"
FEWEST_ITEMS = 6  # a term of fewer items says nothing about new ones
MOST_TERMS = 20_000
LEAST_GAIN = 0.01  # the share of the firing's variance that a further term must explain
# From one of Unicode's word boundaries (UAX 29) to the next. In an unspaced script, that is a character.
_WORD = regex.compile(r"\w.*?\b|[?!]", regex.WORD)
_SENTENCE_END = regex.compile(r"(?<=[.?!:])\s+|(?<=[。？！])")
_UNSPACED = r"[\p{Line_Break=Ideographic}\p{Line_Break=Complex_Context}\p{Hiragana}\p{Katakana}ー々]"
_FALSE_SPACE = regex.compile(rf"(?<={_UNSPACED}) (?={_UNSPACED})|(?<=\w) (?=[?!])")


def ngrams(text: str, longest: int = LONGEST) -> set[str]:
    """Lower-case word n-grams within a sentence. Those that open the text also appear after `START`."""
    return {
        " ".join(words[i : i + n])
        for words in _sentences(text)
        for n in range(1, longest + 1)
        for i in range(len(words) - n + 1)
    } - {START}


def _sentences(text: str) -> list[list[str]]:
    first, *rest = map(_WORD.findall, _SENTENCE_END.split(text.casefold().strip()))
    return [[START, *first], *rest]


def spans(text: str, words: str, opening: bool = False) -> list[tuple[int, int]]:
    """Where `text` has an n-gram or a symbol; with `opening`, only at its start."""
    if not _WORD.match(words):
        symbols = [match.span() for match in regex.finditer(regex.escape(words), text)] if words else []
        return [span for span in symbols if not (opening and text[: span[0]].strip())]
    wanted = words.split()
    matches = list(_WORD.finditer(text))
    said = [match[0].casefold() for match in matches]
    starts = [at for at in range(1 if opening else len(said)) if said[at : at + len(wanted)] == wanted]
    places = [(matches[at].start(), matches[at + len(wanted) - 1].end()) for at in starts]
    return [(start, end) for start, end in places if words in ngrams(text[start:end], len(wanted))]


def widened(term: str, texts: Iterable[str]) -> str:
    """The longest n-gram around `term` that all the `texts` share. Templates make it a long one."""
    first, *others = texts
    around = [
        ngram
        for ngram in ngrams(first, LONGEST_SHOWN)
        if f" {term} " in f" {ngram} " and (START in ngram) == (START in term)
    ]
    lines = [_as_line(text) for text in others]
    shared = (ngram for ngram in around if all(f" {ngram} " in line for line in lines))
    return max(shared, key=lambda ngram: (len(ngram), ngram), default=term)


@lru_cache(maxsize=2**14)
def _as_line(text: str) -> str:
    """The text in a form that has each of its n-grams between spaces."""
    return f" {' | '.join(map(' '.join, _sentences(text)))} "


def shown(term: str) -> str:
    """An n-gram in quotes, or a `key: value` as it is."""
    term = _FALSE_SPACE.sub("", term)
    if term.startswith(f"{START} "):
        return f"opening “{term[2:]}”"
    return term if ": " in term else f"“{term}”"


def vocabulary(
    rows: Sequence[Collection[str]], items: Array, most: int, fewest: int = FEWEST_ITEMS
) -> list[str]:
    """The `most` terms that occur in the most items. The longer come first among equals."""
    occurrences = {(term, item) for terms, item in zip(rows, items, strict=True) for term in terms}
    counts = Counter(term for term, _ in occurrences)
    common = (term for term, count in counts.items() if count >= fewest)
    return sorted(common, key=lambda term: (-counts[term], -len(term), term))[:most]


def presence(rows: Sequence[Collection[str]], terms: Sequence[str]) -> sparse.csr_array:
    """[n, terms], with a one where a row has a term."""
    column_of = {term: number for number, term in enumerate(terms)}
    columns_by_row = [sorted(column_of[term] for term in row if term in column_of) for row in rows]
    indices = np.array([column for columns in columns_by_row for column in columns], int)
    starts = np.cumsum([0, *map(len, columns_by_row)])
    return sparse.csr_array((np.ones(len(indices)), indices, starts), (len(rows), len(terms)))


def fit_name(terms: sparse.csr_array, fires: Array, most: int) -> tuple[list[int], Array]:
    """Forward selection of at most `most` columns that raise the chance of `fires` [n], and their weights.

    It is least squares with the two classes weighted equally, as in the AUC. Unweighted, the name of a rare
    feature would cover only the few rows on which it is surest.
    """
    if fires.all() or not fires.any():
        return [], np.empty(0)
    root_weight = np.sqrt(np.where(fires, 0.5 / fires.sum(), 0.5 / (~fires).sum()))
    x = sparse.diags_array(root_weight) @ terms
    y = root_weight * (2 * fires - 1)
    chosen: list[int] = []
    basis = root_weight[:, None]  # orthonormal: the intercept, then the chosen columns
    residual = y
    spread = (x * x).sum(0) - (root_weight @ x) ** 2  # each column's sum of squares outside the basis
    for _ in range(most):
        gains = np.where(spread > 1e-9, np.maximum(residual @ x, 0) ** 2 / np.maximum(spread, 1e-9), 0)
        if gains.max(initial=0) <= LEAST_GAIN:
            break
        chosen.append(int(gains.round(9).argmax()))
        unit = x[:, chosen[-1:]].toarray()[:, 0]
        unit -= basis @ (unit @ basis)
        unit /= np.linalg.norm(unit)
        basis = np.column_stack([basis, unit])
        spread = spread - (unit @ x) ** 2
        residual = residual - unit * (unit @ residual)
    return chosen, np.linalg.lstsq(np.column_stack([x[:, chosen].toarray(), root_weight]), y)[0][:-1]


def auc(score: Array, fires: Array) -> float:
    """The area under the ROC curve. NaN if `fires` is constant."""
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(fires, score)) if fires.any() and not fires.all() else np.nan
