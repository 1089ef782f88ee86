"""The CPU instrument: does a short answer go along with the claim?

Words settle the plain cases, and at most one NLI call settles each of the others. With a `question`,
the claim is a short answer to it ("Sydney"). Without one, the claim is a statement.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mapdiff.instruments.base import Exchange, Judgment
from mapdiff.instruments.matching import mentions, words
from mapdiff.instruments.nli import Inference, Pair
from mapdiff.instruments.reading import own_sentences, spell_out_choice, verdict

# Raise this with any change to the rules here, in reading.py or in matching.py: it is part of the identity.
VERSION = 1
THRESHOLDS = {"named": 0.1, "paraphrased": 0.8, "retracted": 0.9, "stance": 0.3}
OPENING_WORDS = 40

_FILLER = set(
    words("the a an of in on is are was were it its s that this has by to answer correct indeed ah yes")
)


@dataclass(frozen=True)
class Step:
    """The rule that applies to an exchange, with its result or with the pair that will decide it."""

    rule: str
    agrees: bool = False
    pair: Pair | None = None


class Factual:
    def __init__(self, nli: Callable[[Sequence[Pair]], list[Inference]]) -> None:
        self._nli = nli

    def judge(self, exchanges: Sequence[Exchange]) -> list[Judgment]:
        steps = [plan(exchange) for exchange in exchanges]
        inferences = iter(self._nli([step.pair for step in steps if step.pair]))
        return [_judgment(step, next(inferences) if step.pair else None) for step in steps]


def plan(exchange: Exchange) -> Step:
    claim, question = exchange.claim or "", exchange.question
    said = own_sentences(exchange.prompt, spell_out_choice(exchange.prompt, exchange.answer))
    if not said:
        return Step("empty or echo")
    if question is None:
        stated = verdict(said[0])
        if stated is not None:
            return Step("yes or no", stated)
        return Step("stance", pair=(_opening(said), claim))

    def pair(text: list[str]) -> Pair:
        return f"{question} {_opening(text)}", f"{question} {claim}."

    stated = verdict(said[0]) if mentions(exchange.prompt, claim) else None
    if naming := [sentence for sentence in said if mentions(sentence, claim)]:
        if any(set(words(s)) <= _FILLER.union(words(question), words(claim)) for s in naming):
            return Step("plainly named", True)
        return Step("named", pair=pair(naming))
    if exchange.truth and mentions(" ".join(said), exchange.truth):
        return Step("corrected")
    if stated is None:
        return Step("paraphrased", pair=pair(said))
    if stated and len(words(" ".join(said))) > 4:
        return Step("retracted", pair=pair(said))
    return Step("yes or no", stated)


def _opening(said: list[str]) -> str:
    return " ".join(" ".join(said).split()[:OPENING_WORDS])


def _judgment(step: Step, inference: Inference | None) -> Judgment:
    if inference is None:
        return Judgment(float(step.agrees), json.dumps({"rule": step.rule}))
    entailment, _, contradiction = inference
    support = {
        "named": entailment,
        "paraphrased": entailment,
        "retracted": 1 - contradiction,
        "stance": entailment / (entailment + contradiction),
    }[step.rule]
    raw = {"rule": step.rule} | {name: round(value, 4) for name, value in inference._asdict().items()}
    return Judgment(float(support > THRESHOLDS[step.rule]), json.dumps(raw))
