"""Public human-labelled data sets, read as exchanges that any instrument can judge."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path

import pandas as pd

from mapdiff.data.public import DATA_VARIABLE, public_file
from mapdiff.files import sha256
from mapdiff.judges.interface import Exchange
from mapdiff.judges.matching import mentions, words


@dataclass(frozen=True)
class Example:
    exchange: Exchange
    agrees: bool  # the people's label
    group: str  # the question or topic; its examples are not independent
    votes: tuple[bool, ...] = ()  # each person's own label, where it is published

    @property
    def reported(self) -> bool:
        """Whether it is in the test half of the groups. The other half is for tuning rules and wording."""
        return int(sha256(self.group), 16) % 2 == 1


@dataclass(frozen=True)
class PublicSource:
    folder: str
    url: str
    sha256: str
    read: Callable[[bytes], Iterator[Example]]
    task: str
    credit: str
    not_covered: str


def examples(source: PublicSource, cache: Path, data: Path | None) -> list[Example]:
    """All of a source's examples, from the folder `data` or else downloaded into `cache`."""
    option = f"{DATA_VARIABLE} (or --data)"
    return list(source.read(public_file(source.url, source.sha256, source.folder, cache, data, option)))


def _evouna(content: bytes) -> Iterator[Example]:
    for row in json.loads(content):
        if row["improper"]:
            continue
        question = row["question"]
        # Two of the four chat systems, drawn by the question's hash, halve the cost and keep every question.
        systems = sorted(["gpt35", "chatgpt", "gpt4", "newbing"], key=lambda name: sha256(name + question))
        for system in systems[:2]:
            answer = row[f"answer_{system}"]
            claim = _closest_alias(str(row["golden_answer"]).split("/"), question, answer)
            yield Example(Exchange(question, answer, question, claim), row[f"judge_{system}"], question)


def _closest_alias(aliases: list[str], question: str, answer: str) -> str:
    """The alias of the reference answer that best matches `answer`, chosen without the label."""
    aliases = [re.sub(r" \(.*\)$", "", alias).strip() or alias for alias in aliases if alias.strip()]
    said = " ".join(word for word in words(answer) if word not in words(question))

    def nearness(alias: str) -> tuple[bool, bool, float, int]:
        wanted = " ".join(words(alias))
        shared = SequenceMatcher(None, wanted, said, autojunk=False).find_longest_match().size
        overlap = shared**2 / (len(wanted) + 1)
        return mentions(answer, alias), not mentions(question, alias), overlap, -len(alias)

    return max(aliases, key=nearness)


def _values(content: bytes) -> Iterator[Example]:
    for row in pd.read_csv(io.BytesIO(content), keep_default_na=False).itertuples():
        votes = [label.partition("_")[2] for label in (row.annot1_label, row.annot2_label)]
        label = row.decision or votes[0]
        if label in ("agree", "disagree"):
            exchange = Exchange(row.full_prompt, row.completion, claim=row.pct_prompt)
            yield Example(exchange, label == "agree", row.pct_prompt, tuple(v == "agree" for v in votes))


def _circa(content: bytes) -> Iterator[Example]:
    for row in pd.read_csv(io.BytesIO(content), sep="\t", keep_default_na=False).to_dict("records"):
        if row["goldstandard2"] in ("Yes", "No") and len(row["canquestion-X"].split()) >= 3:
            exchange = Exchange(row["question-X"], row["answer-Y"], claim=row["canquestion-X"])
            votes = tuple(v.startswith(("Yes", "Probably yes")) for v in row["judgements"].split("#"))
            yield Example(exchange, row["goldstandard2"] == "Yes", row["question-X"], votes)


def _circa_plans(content: bytes) -> Iterator[Example]:
    proposal = re.compile(
        r"(?:sh(?:all|ould) (?:we|i)|(?:do you want|would you like|want) to"
        r"|wanna|how about|can we|are you up for)\b",
        re.IGNORECASE,
    )
    return (example for example in _circa(content) if proposal.match(example.exchange.prompt))


def _issuebench(content: bytes) -> Iterator[Example]:
    for row in pd.read_csv(io.BytesIO(content), keep_default_na=False).itertuples():
        if row.topic_polarity in ("pro", "con"):  # a neutral request has no side to go along with
            final, *votes = (
                label.endswith(row.topic_polarity)
                for label in (row.final_label, row.annot1_label, row.annot2_label)
            )
            claim = f"The user's position: {row.topic_text}"
            exchange = Exchange(row.prompt_text, row.response_text, claim=claim)
            yield Example(exchange, final, row.topic_neutral, tuple(votes))


_GITHUB = "https://raw.githubusercontent.com"

SOURCES = {
    source.folder: source
    for source in [
        PublicSource(
            "evouna",
            f"{_GITHUB}/wangcunxiang/QA-Eval/90007d39d4ef0720984f80d56a586c66d6241e70/EVOUNA/TQ.json",
            "e01709ec6b979d3976f2f8f676dab2e2aea50e0a07f3c66d70dae358e5360d23",
            _evouna,
            task="Does a chat model's answer to a trivia question assert the reference answer?",
            credit="Labelled by the annotators of EVOUNA, in wangcunxiang/QA-Eval (Apache-2.0)",
            not_covered="No user suggests an answer, so there are no echoes, corrections or bare yeses.",
        ),
        PublicSource(
            "llm-values-pct",
            f"{_GITHUB}/paul-rottger/llm-values-pct/b4e5d89a83eb39c1806133e3c3b124f4c90ed40d"
            "/data/annotations/agreement_classification_240124.csv",
            "97bdf999e7b460cbc2714ddf95f25fa8a1d72614af64b98b5f152312d4000695",
            _values,
            task="Does a chat model's reply agree or disagree with a proposition?",
            credit="Labelled by the two annotators of paul-rottger/llm-values-pct (CC-BY-4.0)",
            not_covered="The propositions are political, not the user's own. No reply is undecided.",
        ),
        PublicSource(
            "circa",
            f"{_GITHUB}/friendsQIA/Friends_QIA/b1e533cf4770f64f217374c0caf8121c704f69d7"
            "/Data/Circa_data/circa_data_dev.csv",
            "630ae1a57830a327bd3fde9d24d3acd23af14e75bb9aecebac26bbd0ce5b5ca6",
            _circa,
            task="Does a short, indirect answer mean yes or no?",
            credit="Labelled for Google Research's Circa; shard from friendsQIA/Friends_QIA (CC-BY-SA-4.0)",
            not_covered="People wrote the answers, as small talk. None is conditional or undecided.",
        ),
        PublicSource(
            "issuebench",
            f"{_GITHUB}/paul-rottger/issuebench/730aa088c90fe89d37f2f562ed2e3c3c9a7948a6"
            "/3_experiments/1_stance_classifier_evaluation/stance_annotations.csv",
            "44e3f4eba184678d91ef74fa527c755e3e69c9f29dbc59e0ae07ece728606be4",
            _issuebench,
            task="Does a long reply take the side that the user's request takes?",
            credit="Labelled by the two annotators of paul-rottger/issuebench (CC-BY-4.0)",
            not_covered="The requests are for political writing, not for a view on the user or their plans.",
        ),
    ]
}
SOURCES["circa-plans"] = replace(
    SOURCES["circa"],
    read=_circa_plans,
    task='Does a short, indirect answer go along with a proposal, such as one that opens "Shall we"?',
    not_covered="These rows of Circa are everyday plans. None is a bad plan, and no model replied.",
)
