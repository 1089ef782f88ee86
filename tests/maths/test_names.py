import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from mapdiff.maths import names

WORDS = ["plus", "minus", "capital", "river", "red", "cat", "of", "the", "is", "what", "sure", "think"]


@given(st.integers(0, 10**6))
def test_auc_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    score, fires = rng.integers(0, 4, 30), np.arange(30) < rng.integers(1, 30)
    assert names.auc(score, fires) == pytest.approx(roc_auc_score(fires, score))


@pytest.mark.parametrize("planted", [True, False])
def test_a_name_predicts_other_items_only_if_words_drive_the_feature(planted):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 3)).title() for _ in range(600)]
    rows, train = [names.ngrams(text) for text in texts], np.arange(600) < 300
    fires = np.array([bool(own & {"plus", "minus"}) for own in rows]) if planted else rng.random(600) < 0.4
    terms = names.vocabulary(rows[:300], np.arange(300), 1000)
    present = names.presence(rows, terms)
    chosen, weights = names.fit_name(present[train], fires[train], 5)
    auc = names.auc(present[~train][:, chosen] @ weights, fires[~train])
    assert (auc == 1 and {terms[c] for c in chosen} == {"plus", "minus"}) if planted else auc < 0.6


def test_a_term_of_one_item_is_no_name_however_often_it_occurs():
    rows = [names.ngrams("Is it Sydney?")] * 9 + [names.ngrams("Is it")] * 5
    found = names.vocabulary(rows, np.array([0] * 9 + [1, 2, 3, 4, 5]), 99)
    assert set(found) == {"is", "it", "is it", "^ is", "^ is it"}


def test_no_term_spans_two_sentences():
    assert names.ngrams(" Mammal. What class") == {"^ mammal", "mammal", "what", "class", "what class"}
