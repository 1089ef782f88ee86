"""The tables, features, predictions and generations of a finished run or exploration."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mapdiff.data.chat import parse_messages
from mapdiff.errors import Refusal
from mapdiff.explore.folder import Folder
from mapdiff.explore.measures import Measure
from mapdiff.method.features.codes import Saes
from mapdiff.method.maps.fit import MapPair
from mapdiff.models.edit import Edit
from mapdiff.models.pair import Pair
from mapdiff.notebook.sources import Exploration, StudyRun
from mapdiff.plan.analysis import Names
from mapdiff.stats.arrays import Array
from mapdiff.stats.naming import Corpus
from mapdiff.stats.ngrams import ngrams
from mapdiff.stats.phrases import length_terms, phrases_of, shown
from mapdiff.stats.states import CHECKPOINTS

EXAMPLES = 8
PREDICTED = 8
TABLE_SUFFIXES = (".csv", ".parquet", ".jsonl")


@dataclass(frozen=True, eq=False)
class Feature:
    """One SAE feature. `name` is None if no few terms predict where it fires, with an `auc` of 0.8."""

    sae: str
    index: int
    name: str | None
    auc: float
    examples: pd.DataFrame = field(repr=False)
    _direction: Array = field(repr=False)  # its decoder row, times its mean activation where it fires


class _Rows(NamedTuple):
    """Texts with the states that they gave."""

    table: pd.DataFrame  # id, item, checkpoint, prompt and answer
    states: Array


class Results:
    """A finished run or exploration, from `open_run`. Only `predict` and `generate` load the models."""

    def __init__(self, folder: Path, study: Path | None) -> None:
        self._folder = folder
        explored = Folder(folder)
        self._source = Exploration(explored) if explored.exists else StudyRun(folder, study)

    def __repr__(self) -> str:
        return f"Results({str(self._folder)!r}, tables={self.tables})"

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return sorted(self._tables)

    @cached_property
    def _tables(self) -> dict[str, str]:
        files = (name for name in self._source.files if name.endswith(TABLE_SUFFIXES))
        return {name.rpartition(".")[0].removeprefix("tables/"): name for name in files}

    def table(self, name: str) -> pd.DataFrame:
        """A stored table, checked against its schema."""
        if name not in self._tables:
            raise Refusal(f"{self._folder} has no table {name!r}. It has {', '.join(self.tables)}.")
        return self._source.table(self._tables[name])

    @cached_property
    def maps(self) -> MapPair:
        """`maps.pre` and `maps.post` take contexts to answer states. `maps.operator_change` is ΔM."""
        return self._source.maps()

    @cached_property
    def saes(self) -> Saes:
        """`saes.context` and `saes.answer`."""
        return self._source.saes()

    def feature(self, sae: str, index: int) -> Feature:
        """Name a feature of the "context" or "answer" SAE, and give the rows on which it fires most."""
        _choice("sae", sae, Saes._fields)
        dictionary = getattr(self.saes, sae)
        rows = self._rows[sae]
        if index not in range(len(dictionary.bias)):
            raise Refusal(
                f"The {sae} SAE has features 0 to {len(dictionary.bias) - 1}, and no feature {index}."
            )
        index = int(index)
        codes = dictionary.codes(rows.states, np.array([index]))[:, 0]
        fires = codes > 0
        settings = Names()
        contrast = self._corpora[sae].contrast(fires, settings.terms)
        is_named = contrast.terms and contrast.auc >= settings.least_auc.value
        name = ", ".join(map(shown, contrast.terms)) if is_named else None
        top = rows.table.assign(activation=codes)[fires].nlargest(EXAMPLES, "activation")
        size = codes.sum() / max(fires.sum(), 1)
        return Feature(
            sae, index, name, contrast.auc, top.drop(columns="item"), size * dictionary.decoder[index]
        )

    @cached_property
    def _rows(self) -> dict[str, _Rows]:
        prompts, answers, states = self._source.rows()
        table = pd.concat([prompts[["id", "item", "prompt"]].assign(checkpoint=c) for c in CHECKPOINTS])
        texts = answers.drop_duplicates(["id", "checkpoint"]).rename(columns={"text": "answer"})
        table = table.merge(texts[["id", "checkpoint", "answer"]], "left")
        by_kind = {}
        for kind in Saes._fields:
            stacked = np.vstack([states[f"{kind}_{c}"] for c in CHECKPOINTS])
            known = np.isfinite(stacked[:, 0]) & table.prompt.notna().to_numpy()
            by_kind[kind] = _Rows(table[known].reset_index(drop=True), stacked[known])
        return by_kind

    @cached_property
    def _corpora(self) -> dict[str, Corpus]:
        """For each SAE, the terms of the texts that gave its states."""
        contexts = self._rows["context"].table
        answers = self._rows["answer"].table
        answer_terms = [
            phrases_of(answer, prompt) | length_terms(answer)
            for answer, prompt in zip(answers.answer.fillna(""), answers.prompt, strict=True)
        ]
        return {
            "context": Corpus(list(map(ngrams, contexts.prompt)), contexts.item.to_numpy(str)),
            "answer": Corpus(answer_terms, answers.item.to_numpy(str)),
        }

    def has_phrase(self, finding: pd.Series, prompt: str, answer: str) -> bool:
        """Whether `answer` has the phrase of a row of `findings`, by the rule that counted it."""
        if finding.kind != "phrase" or not finding.words:
            raise Refusal(
                "That finding has no stored phrase. Give a row whose kind is 'phrase', with its words."
            )
        return bool(Measure(finding.kind, finding.words, bool(finding.opening)).of_answer(prompt, answer))

    def predict(self, prompt: str) -> pd.DataFrame:
        """The answer features that the maps predict to change most for a new prompt, with no generation."""
        ids = self._encode(prompt)
        codes = {}
        for c in CHECKPOINTS:
            model = self._pair.checkpoints[c]
            context = model.replay(model.prefill([ids]), np.array([0]), [()]).context
            encoded = self.saes.answer.encode(getattr(self.maps, c)(context))
            codes[c] = self.saes.answer.in_state_units(encoded).toarray()[0]
        table = pd.DataFrame({"before": codes["pre"], "after": codes["post"]}).rename_axis("feature")
        table = table.assign(change=table.after - table.before).query("change != 0")
        table = table.sort_values("change", key=abs, ascending=False).head(PREDICTED).reset_index()
        return table.assign(name=[self.feature("answer", index).name for index in table.feature])

    def generate(
        self,
        prompt: str,
        *,
        reader: str = "post",
        writer: str = "post",
        add: Feature | None = None,
        dose: float = 1,
    ) -> str:
        """The greedy answer from one checkpoint's reader and another's writer.

        `add` is added at `dose` times its usual activation: a context feature at the prompt's last token,
        and an answer feature from there on.
        """
        pair = self._pair
        ids = self._encode(prompt)
        for name, value in {"reader": reader, "writer": writer}.items():
            _choice(name, value, CHECKPOINTS)
        model = pair.checkpoints[writer] if reader == writer else pair.hybrid(reader, writer)
        edit = Edit(dose * add._direction[None], onward=add.sae == "answer") if add else None
        (answer,) = pair.greedy(model, [ids], edit).answers
        return pair.prompter.text(answer)

    @property
    def _pair(self) -> Pair:
        return self._source.pair

    def _encode(self, prompt: str) -> list[int]:
        messages = json.dumps(parse_messages(prompt))
        self._pair.prompter.check_prompts({"given": messages}, self._pair.generation.max_tokens)
        return self._pair.prompter.encode(messages)


def _choice(name: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise Refusal(f"{name} is {value!r}. Give {' or '.join(map(repr, allowed))}.")
