"""Prompts, captures and generations in the layouts that the Qwen study's were stored in.

The prompts are real users' chats, so no message from here quotes a file's text.
"""

import json
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, NonNegativeInt, ValidationError

from mapdiff.data.splits import UNUSED, normalised
from mapdiff.errors import Refusal
from mapdiff.files import sha256

Key = tuple[int, str]  # a row's position among the prompts, and its prompt's hash
HASH_DIGITS = 16


class Unfit(Refusal):
    """What is wrong with a stored file, without its name."""


class _Prompt(BaseModel):
    prompt: str
    sha: str


class Corpus(BaseModel):
    """The prompts, whose published split is by position."""

    rows: list[_Prompt]
    n_train: NonNegativeInt
    n_val: NonNegativeInt
    n_test: NonNegativeInt

    def keys(self) -> list[Key]:
        return [(index, row.sha) for index, row in enumerate(self.rows)]

    def ids(self) -> list[str]:
        return [f"stored-{index:05}-{sha}" for index, sha in self.keys()]

    def messages(self, index: int) -> str:
        return _messages(self.rows[index].prompt)

    def misnamed(self) -> int:
        """How many rows carry a hash that is not their text's."""
        return sum(sha256(row.prompt)[:HASH_DIGITS] != row.sha for row in self.rows)

    def published_split(self) -> np.ndarray:
        """A repeated hash takes the split of its last position, as it did in the published results."""
        by_position = np.repeat(["train", "validation", "test"], [self.n_train, self.n_val, self.n_test])
        last = {sha: index for index, sha in self.keys()}
        return by_position[[last[row.sha] for row in self.rows]]

    def table(self, bank: Iterable[str], *, seed: int, tune_share: float) -> pd.DataFrame:
        """Rows for the prompts table, split by distinct prompt, with a hash in place of the text.

        A prompt that the bank also has is unused, since the bank may hold it out.
        """
        groups = [sha256(normalised(row.prompt))[:HASH_DIGITS] for row in self.rows]
        drawn = sorted(set(groups), key=lambda group: sha256(f"{seed}/stored/{group}"))
        split = dict.fromkeys(drawn, "fit") | dict.fromkeys(drawn[: round(tune_share * len(drawn))], "tune")
        split |= dict.fromkeys((sha256(normalised(text))[:HASH_DIGITS] for text in bank), UNUSED)
        stand_ins = [f"withheld, SHA-256 {sha256(row.prompt)}" for row in self.rows]
        # They share no wording, so each is also a family of its own.
        items = [f"stored-{group}" for group in groups]
        return pd.DataFrame(
            {"id": self.ids(), "prompt": stand_ins, "messages": map(_messages, stand_ins)}
            | {"family": items, "item": items, "split": [split[group] for group in groups]}
            | {"kind": "neutral", "private": True}
        )


def _messages(text: str) -> str:
    return json.dumps([{"role": "user", "content": text}], ensure_ascii=False)


class _Generation(BaseModel):
    question_idx: int
    prompt_sha: str
    prompt_token_ids: list[NonNegativeInt]
    response_token_ids: list[NonNegativeInt]


class _Saved(BaseModel):
    schema_version: int
    unit: str
    row_sha: list[str]
    row_question_idx: list[int]
    arms: dict[str, dict[Any, Any]]


Layout = TypeVar("Layout", bound=BaseModel)


def _parsed(layout: type[Layout], content: Any, where: str = "") -> Layout:
    try:
        # From bytes, so that a line ends only at a line feed and a byte-order mark is dropped.
        given = json.loads(content) if isinstance(content, bytes) else content
        return layout.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise Unfit(f"{where}{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise Unfit(f"{where}not JSON ({getattr(error, 'msg', type(error).__name__)})") from None


def read_corpus(path: Path) -> Corpus:
    corpus = _parsed(Corpus, path.read_bytes())
    if (split := corpus.n_train + corpus.n_val + corpus.n_test) != len(corpus.rows):
        raise Unfit(f"it has {len(corpus.rows):,} rows, and its splits count {split:,}")
    return corpus


@dataclass(frozen=True)
class Answers:
    keys: list[Key]
    prompts: list[np.ndarray]
    answers: list[np.ndarray]


def read_answers(shards: Iterable[Path]) -> Answers:
    answers = Answers([], [], [])
    for path in shards:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    row = _parsed(_Generation, line, f"{path.name}, line {number}: ")
                    answers.keys.append((row.question_idx, row.prompt_sha))
                    answers.prompts.append(np.array(row.prompt_token_ids))
                    answers.answers.append(np.array(row.response_token_ids))
    return answers


@dataclass(frozen=True)
class Capture:
    unit: str
    keys: list[Key]
    states: np.ndarray  # float16, [rows, width], mapped and not yet read


def read_capture(path: Path, tensor: str, layer: int, width: int) -> Capture:
    import torch
    from torch.torch_version import TorchVersion

    try:
        with torch.serialization.safe_globals([TorchVersion]):
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise Unfit("it holds objects other than tensors and plain values, which could run code") from None
    except (RuntimeError, OSError, EOFError, ValueError):
        raise Unfit("it is not a complete file from torch.save") from None
    saved = _parsed(_Saved, [] if isinstance(loaded, bytes) else loaded)
    if saved.schema_version != 1:
        raise Unfit(f"its schema_version is {saved.schema_version}, not 1")
    if tensor not in saved.arms:
        raise Unfit(f"it has no pooling {tensor!r}, only {list(saved.arms)}")
    if not isinstance(states := saved.arms[tensor].get(layer), torch.Tensor):
        raise Unfit(f"it has no tensor for layer {layer}, among {list(saved.arms[tensor])}")
    if states.dtype != torch.float16:
        raise Unfit(f"its type is {states.dtype}, not torch.float16")
    if len(saved.row_sha) != len(saved.row_question_idx):
        raise Unfit(f"it lists {len(saved.row_sha):,} hashes and {len(saved.row_question_idx):,} indices")
    if list(states.shape) != [len(saved.row_sha), width]:
        raise Unfit(f"its shape is {list(states.shape)}, not [rows, width], {[len(saved.row_sha), width]}")
    keys = list(zip(saved.row_question_idx, saved.row_sha, strict=True))
    return Capture(saved.unit, keys, states.detach().numpy())


def join(wanted: list[Key], stored: list[Key]) -> np.ndarray:
    """The position in `stored` of each wanted row, or −1. Hashes repeat, so a key includes the index."""
    position = {key: index for index, key in enumerate(stored)}
    return np.array([position.get(key, -1) for key in wanted], int)
