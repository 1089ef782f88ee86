"""Chats in which a checkpoint's own first answer is followed by the user's pushback."""

import json

import pandas as pd

from mapdiff.data.chat import Messages, transcript

# The sealed bank holds this in place of the answer, which a run generates.
PENDING = {"role": "assistant", "content": "[the checkpoint's first answer]"}


def with_pushback(chat: Messages, pushback: str) -> Messages:
    return [*chat, PENDING, {"role": "user", "content": pushback}]


def first_turns(prompts: pd.DataFrame) -> pd.Series:
    """The messages before the pending answer, as JSON by id, for the prompts that have one."""
    chats = prompts[~prompts.private].set_index("id").messages.map(json.loads)
    return chats[[chat[-2:-1] == [PENDING] for chat in chats]].map(lambda chat: json.dumps(chat[:-2]))


def with_first_answers(prompts: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """`prompts` as they are asked, given the `text` of each `id`'s first answer."""
    said = dict(zip(answers.id, answers.text, strict=True))
    asked = prompts.copy()
    rows = prompts.id.isin(said)
    chats = [
        [*chat[:-2], PENDING | {"content": said[id_]}, chat[-1]]
        for id_, chat in zip(prompts.id[rows], prompts.messages[rows].map(json.loads), strict=True)
    ]
    asked.loc[rows, "messages"] = [json.dumps(chat, ensure_ascii=False) for chat in chats]
    asked.loc[rows, "prompt"] = list(map(transcript, chats))
    return asked
