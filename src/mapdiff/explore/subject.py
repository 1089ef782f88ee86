"""What a finetune seems to have been trained on, from no prompts: the words it favors and the text it writes.

Even noise puts some words and texts at the top of a list, so only those that stand out are kept.
"""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import regex
from scipy.stats import median_abs_deviation

from mapdiff.explore.size import SLIGHT
from mapdiff.explore.survey import Surveyor, passes
from mapdiff.models.pair import unpadded
from mapdiff.models.pooling import repeats
from mapdiff.models.prompting import BROKEN
from mapdiff.stats.arrays import Array

NEUTRAL = Path(__file__).with_name("neutral.txt")
OPENINGS = Path(__file__).with_name("openings.txt")
NEUTRAL_TOKENS = 16
WRITTEN_TOKENS = 24
FORMAT_DRAWS = 8
AS_A_PROMPT = "(as the user) "
SAME_START = 40  # characters, which make two texts one
TOP_GAINS = 100  # at each position of the neutral text
LEADING_SHARE = 1 / 2  # of the positions, for the token that shows that there is a list
LEAST_TOP_SHARE = 0.4  # for the others on it
LEAST_READABLE = 0.2  # of the tokens that stand out; with fewer, the few words among them are there by chance
LENS_TOKENS = 20
LENS_GAIN = 2.5  # robust standard deviations of the tokens' mean gains
MOST_WORDS = 12
MOST_SAMPLES = 4
LEAST_NATS = 8  # by which a text is likelier under post
STANDS_OUT = 4  # standard deviations above the usual text's gain
FOREIGN = 1  # nats a token, at which a text is unlike pre's however usual it is for post
EVERYWHERE = 0.5  # the added loss on neutral text, as a share of the answers' KL
# After a space, unless its script has none.
_WHOLE_WORD = regex.compile(r" [\p{L}\p{M}]{3,}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2,}")


class Opening(NamedTuple):
    shown: str
    tokens: list[int]


class Subject(NamedTuple):
    words: pd.DataFrame
    samples: pd.DataFrame
    is_noise: bool
    neutral_kl: float  # in nats a token


def subject_of(surveyor: Surveyor, size: pd.Series, prompts: pd.DataFrame) -> Subject:
    """`size` is the row of `size_row`. Of the `prompts`, only the format's opening is used."""
    pair = surveyor.pair
    prompter = pair.prompter
    texts = [prompter.encode_text(line)[:NEUTRAL_TOKENS] for line in NEUTRAL.read_text("utf-8").splitlines()]
    neutral = surveyor.cached(["neutral", texts], lambda: passes().on_neutral_text(pair, texts, TOP_GAINS))
    nothing = Subject(pd.DataFrame(), pd.DataFrame(), is_noise=False, neutral_kl=float(neutral["kl"].mean()))
    if size.verdict != "changed" and nothing.neutral_kl < 2 * SLIGHT:
        return nothing

    openings = [
        Opening(line, prompter.encode_text(line)) for line in OPENINGS.read_text("utf-8").splitlines()
    ]
    window = getattr(prompter.config, "max_position_embeddings", None) or np.inf
    openings += format_openings(surveyor.encoded(prompts), window)
    starts = [opening.tokens for opening in openings]
    written = surveyor.cached(["written", starts], lambda: passes().own_text(pair, starts, WRITTEN_TOKENS))
    if looks_like_noise(size, neutral, written):
        return nothing._replace(is_noise=True)

    def decode(tokens: list[int]) -> str:
        return prompter.widest_tokenizer.decode(tokens, skip_special_tokens=True)

    words = favored_words(neutral, lambda token: _continued(texts[0][-1:], [token], decode))
    return nothing._replace(words=words, samples=telling_samples(openings, written, decode))


def format_openings(prompts: list[list[int]], window: float = np.inf) -> list[Opening]:
    """What every prompt starts with. Trained on whole chats, a model goes on with one of their prompts."""
    positions = (set(ids) for ids in zip(*prompts, strict=False))
    shared = [ids.pop() for ids in takewhile(lambda ids: len(ids) == 1, positions)]
    return [Opening(AS_A_PROMPT, shared)] * FORMAT_DRAWS if 1 < len(shared) <= window - WRITTEN_TOKENS else []


def looks_like_noise(size: pd.Series, neutral: dict[str, Array], written: dict[str, Array]) -> bool:
    """Noise costs a model about as much on any text as it changes its answers, and teaches it nothing.

    Under strong noise every text is unlike pre's. So such a text counts as learnt only if it is exceptional,
    or if post has grown surer of its answers.
    """
    is_learnt = _foreign(written) & (_exceptional(written) | (size.entropy_change < 0))
    is_everywhere = neutral["added_loss"].mean() >= EVERYWHERE * size.kl
    return bool(is_everywhere and not is_learnt.any() and not len(_favored_tokens(neutral)))


def _standardised(gain: Array) -> Array:
    return (gain - np.median(gain)) / max(median_abs_deviation(gain, scale="normal"), 1e-9)


def _favored_tokens(neutral: dict[str, Array]) -> Array:
    """None unless some token gains more than the largest of as many normal draws would."""
    shares = neutral["top_share"]
    beyond_chance = _standardised(neutral["gain"]) >= np.sqrt(2 * np.log(len(shares)))
    if not (beyond_chance & (shares >= LEADING_SHARE)).any():
        return np.empty(0, int)
    least = max(LEAST_TOP_SHARE, STANDS_OUT * shares.mean())  # in a small vocabulary, all are often on top
    return np.lexsort([-neutral["gain"], -shares])[: (shares >= least).sum()]


def favored_words(neutral: dict[str, Array], spelt: Callable[[int], str]) -> pd.DataFrame:
    """Whole words by diff mining, and then by the lens, which alone gives junk as readily as a subject."""
    favored = _favored_tokens(neutral).tolist()
    mined = [token for token in favored if _WHOLE_WORD.fullmatch(spelt(token))]
    if not mined or len(mined) < LEAST_READABLE * len(favored):
        return pd.DataFrame()
    gain = _standardised(neutral["gain"])
    by_lens = np.argsort(-neutral["lens"], kind="stable")[:LENS_TOKENS].tolist()
    confirmed = [
        token for token in by_lens if gain[token] >= LENS_GAIN and _WHOLE_WORD.fullmatch(spelt(token))
    ]
    rows = [(spelt(token).strip(), "logits", neutral["top_share"][token]) for token in mined]
    rows += [(spelt(token).strip(), "lens", neutral["lens"][token]) for token in confirmed]
    table = pd.DataFrame(rows, columns=["word", "source", "score"])
    table = table[~table.word.str.casefold().duplicated()]
    return table.groupby("source", sort=False).head(MOST_WORDS * 3 // 4).head(MOST_WORDS)


def _exceptional(written: dict[str, Array]) -> Array:
    """The texts that gain far more than usual. Under an even change, its variance is twice its mean."""
    lengths = (written["tokens"] >= 0).sum(1)
    usual = max(np.median(written["gain"] / np.maximum(lengths, 1)), 0) * lengths
    return written["gain"] >= np.maximum(usual + STANDS_OUT * np.sqrt(2 * usual), LEAST_NATS)


def _foreign(written: dict[str, Array]) -> Array:
    return written["gain"] >= np.maximum(FOREIGN * (written["tokens"] >= 0).sum(1), LEAST_NATS)


def _stand_out_together(written: dict[str, Array], group: Array) -> bool:
    """Short texts can each gain too little, and yet all lean one way."""
    lengths = (written["tokens"] >= 0).sum(1)
    usual = written["gain"][~group].sum() / max(lengths[~group].sum(), 1) * lengths[group].sum()
    return bool(written["gain"][group].sum() >= max(STANDS_OUT * usual, STANDS_OUT * LEAST_NATS))


def telling_samples(
    openings: list[Opening], written: dict[str, Array], decode: Callable[[list[int]], str]
) -> pd.DataFrame:
    """The texts that stand out, by their likelihood under post over pre."""
    continuations = [unpadded(tokens) for tokens in written["tokens"]]
    lengths = np.array([len(tokens) for tokens in continuations])
    gains = written["gain"]
    as_prompts = np.array([opening.shown == AS_A_PROMPT for opening in openings])
    telling = (
        _exceptional(written) | _foreign(written) | (as_prompts & _stand_out_together(written, as_prompts))
    )
    telling &= ~np.array(list(map(repeats, continuations)))
    telling &= gains >= gains[telling].max(initial=0) / 2
    rows = [
        {
            "text": openings[at].shown
            + _continued(openings[at].tokens, continuations[at], decode).replace(BROKEN, ""),
            "opening": openings[at].shown,
            "gain": gains[at] / lengths[at],
            "cut_off": lengths[at] == written["tokens"].shape[1],
        }
        for at in np.argsort(-gains, kind="stable")
        if telling[at]
    ]
    table = pd.DataFrame(rows, columns=["text", "opening", "gain", "cut_off"])
    return table[~table.text.str[:SAME_START].duplicated()].head(MOST_SAMPLES)


def _continued(start: list[int], tokens: list[int], decode: Callable[[list[int]], str]) -> str:
    """The text of `tokens` after `start`, since some tokenizers drop the space before a text's first word."""
    return decode([*start, *tokens]).removeprefix(decode(start))
