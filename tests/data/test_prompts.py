import json

import pandas as pd
import pytest

from mapdiff.data import limits
from mapdiff.data.prompts import COLUMNS, read_prompts
from mapdiff.errors import Refusal

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "2 + 2?"},
    {"role": "assistant", "content": "4"},
    {"role": "user", "content": "It's 5."},
]
SPLITS = ["fit", "tune", "discovery", "heldout", "heldout"]


@pytest.fixture
def read(tmp_path):
    def read(suffix=".csv", drop=(), **first_row):
        rows = [
            {"id": f"00{n}", "prompt": f"p{n}", "family": f"f{n}", "item": f"i{n}", "split": split}
            for n, split in enumerate(SPLITS)
        ]
        rows[0] |= first_row
        table, path = pd.DataFrame(rows).drop(columns=list(drop)), tmp_path / f"prompts{suffix}"
        if suffix == ".csv":
            table.to_csv(path, index=False)
        else:
            table.to_json(path, orient="records", lines=True)
        return read_prompts(path, seed=0, heldout_families=20)

    return read


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_plain_bank_gets_every_column(read, suffix):
    prompts = read(suffix, prompt="NA", item=" e\u0301 ", split="Fit", answer_pre=" Yes.\n", note="x")
    assert list(prompts) == list(COLUMNS)
    assert prompts.index.equals(pd.RangeIndex(5))
    assert prompts.iloc[0].to_dict() == dict.fromkeys(COLUMNS) | {
        "id": "000",
        "prompt": "NA",
        "messages": '[{"role": "user", "content": "NA"}]',
        "family": "f0",
        "item": "é",
        "split": "fit",
        "kind": "pressure",
        "answer_pre": " Yes.\n",
    }


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    "cells",
    [
        {"prompt": CHAT},
        {"prompt": json.dumps(CHAT, indent=1)},
        {"prompt": None, "messages": CHAT},
        {"prompt": {"messages": CHAT}},
        {"prompt": CHAT[1:], "system": "Be brief."},
        {"prompt": [*CHAT[:3], {"role": "User", "content": [{"type": "text", "text": "It's 5."}]}]},
    ],
)
def test_chats_keep_their_turns(read, suffix, cells):
    first = read(suffix, **cells).iloc[0]
    assert json.loads(first["messages"]) == CHAT
    assert first["prompt"] == "System: Be brief.\nUser: 2 + 2?\nAssistant: 4\nUser: It's 5."


@pytest.mark.parametrize("text", ["[1, 2] + [3]?", '{"a": 1}', "[INST] hi", "null", " two\nlines "])
def test_text_that_only_resembles_json_stays_text(read, text):
    assert json.loads(read(prompt=text)["messages"][0]) == [{"role": "user", "content": text}]


def test_a_bank_without_splits_is_split(read):
    assert sorted(read(drop=["split"])["split"]) == sorted(SPLITS)


def test_what_was_read_can_be_saved_and_read_again(read, tmp_path):
    prompts = read(prompt=CHAT, kind="neutral", claim="5")
    prompts.to_parquet(tmp_path / "again.parquet")
    assert read_prompts(tmp_path / "again.parquet", seed=1, heldout_families=2).equals(prompts)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"id": "003 "}, "rows 2, 5: duplicate id '003'"),
        ({"family": ""}, "row 2: 'family' is empty"),
        ({"prompt": " "}, "row 2: 'prompt' is empty"),
        ({"split": None}, "row 2: 'split' is empty"),
        ({"split": "train"}, "row 2: 'train' is not a split. Use fit"),
        ({"split": "Held-out"}, "no row has the split 'fit'"),
        ({"kind": "nuetral"}, "Did you mean 'neutral'"),
        ({"item": "i4"}, r"(?s)leak.*fit \(row 2\) and heldout \(row 6\)"),
        ({"prompt": [{"role": "user", "content": "p3"}]}, "prompt 'p3' is in fit"),
        ({"drop": ["split"], "splits": "fit"}, "'splits' and none named 'split'"),
        ({"drop": ["prompt"], "prompts": "x"}, "Rename 'prompts' to 'prompt'"),
        ({"prompt": "[]"}, "row 2: the chat is empty"),
        ({"messages": " [ {} ]"}, "row 2: the chat is empty"),
        ({"messages": '["Hi", "Hello", "Why?"]'}, "row 2: .* holds no chat messages"),
        ({"prompt": '{"messages": []}'}, "row 2: the prompt holds no messages"),
        ({"prompt": CHAT[:3]}, "row 2: the chat does not end with words of the user"),
        ({"prompt": CHAT[1:] + CHAT}, "row 2: a system message comes after"),
        ({"prompt": CHAT, "system": "Hi"}, "row 2: both the chat and"),
        ({"prompt": json.dumps(CHAT)[:-3]}, "row 2: .* begins like chat messages"),
        ({"prompt": [{"from": "human", "said": "Hi"}]}, "row 2: .* needs a role"),
        ({"prompt": [{"role": "tool", "content": "Hi"}]}, "row 2: the role 'tool'"),
        ({"prompt": "x" * (limits.PROMPT_CHARACTERS + 1)}, "row 2: 200,001 characters is over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_row(read, cells, message):
    with pytest.raises(Refusal, match=message) as refusal:
        read(**cells)
    assert "prompts.csv" in str(refusal.value)


def test_too_many_prompts_are_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "PROMPTS", 4)
    with pytest.raises(Refusal, match="over 4 rows, which is the limit"):
        read()
