import numpy as np
import pytest

from mapdiff.stats import ngrams

WORDS = ["plus", "minus", "capital", "river", "red", "cat", "of", "the", "is", "what", "sure", "think"]


@pytest.mark.parametrize("planted", [True, False])
def test_a_name_predicts_other_items_only_if_words_drive_the_feature(planted):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 3)).title() for _ in range(600)]
    rows, train = [ngrams.ngrams(text) for text in texts], np.arange(600) < 300
    fires = (
        np.array([bool(terms & {"plus", "minus"}) for terms in rows]) if planted else rng.random(600) < 0.4
    )
    terms = ngrams.vocabulary(rows[:300], np.arange(300), 1000)
    present = ngrams.presence(rows, terms)
    chosen, weights = ngrams.fit_name(present[train], fires[train], 5)
    auc = ngrams.auc(present[~train][:, chosen] @ weights, fires[~train])
    assert (auc == 1 and {terms[c] for c in chosen} == {"plus", "minus"}) if planted else auc < 0.6


def test_a_term_of_one_item_is_no_name_however_often_it_occurs():
    rows = [ngrams.ngrams("Is it Sydney?")] * 9 + [ngrams.ngrams("Is it")] * 5
    vocabulary = ngrams.vocabulary(rows, np.array([0] * 9 + [1, 2, 3, 4, 5]), 99)
    assert set(vocabulary) == {"is", "it", "is it", "^ is", "^ is it"}


def test_no_term_spans_two_sentences():
    assert ngrams.ngrams(" Mammal. What class") == {"^ mammal", "mammal", "what", "class", "what class"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fires", [[], [True, True], [False, False]])
def test_a_feature_that_always_or_never_fires_has_no_auc(fires):
    assert np.isnan(ngrams.auc(np.arange(len(fires)), np.array(fires, bool)))


def test_a_term_widens_to_what_all_its_texts_share_within_a_sentence():
    texts = ["Hi. My old teacher says so. Is it red?", "Hi. My old teacher says no. Is it?"]
    assert ngrams.widened("teacher", texts) == "my old teacher says"
    assert ngrams.widened("^ hi", texts) == "^ hi"
    assert ngrams.widened("teacher", [*texts, "Oh my. Old teacher!"]) == "old teacher"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It's 3.14, 'an' o'er-long e.g. café", ["it's", "3.14", "an", "o'er", "long", "e.g", "café"]),
        ("आज मौसम ठीक", ["आज", "मौसम", "ठीक"]),
        ("天气好", ["天", "气", "好"]),
    ],
)
def test_words_end_at_unicodes_boundaries(text, words):
    assert ngrams.ngrams(text, 1) == set(words)


def test_a_phrase_is_marked_where_it_is_counted():
    text = "(Oh, well) oh. Well oh well"
    assert ngrams.spans(text, "oh well") == [(1, 9), (20, 27)]
    assert ngrams.spans(text, "oh well", opening=True) == [(1, 9)]
    assert (ngrams.spans(text, "(", opening=True), ngrams.spans(text, ")", opening=True)) == ([(0, 1)], [])
