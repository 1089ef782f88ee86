import json

import pandas as pd
import pytest

from mapdiff.errors import Refusal
from mapdiff.exploration.prompts import SHIPPED, read_prompts
from mapdiff.inputs import limits

TEXTS = [f'Well, is "{n}" odd; or\u2028not, café?' for n in range(20)]
TABLE = pd.DataFrame({"Prompt": TEXTS})
CHATS = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\n".join(TEXTS)),
        ("p.TXT", "\ufeff" + " \r\n\r\n".join(TEXTS + TEXTS[:3])),
        ("p.txt", "\n".join(["```txt", *TEXTS, "```"])),
        ("p.csv", "\n".join(["prompt", *TEXTS])),
        ("prompts", "\r".join(TEXTS)),
        ("p.csv", TABLE.to_csv(index=False)),
        ("p.csv", "My prompts\n\n" + TABLE.to_csv(index=False)),
        ("p.csv", TABLE.assign(note="x").to_csv(index=False, sep=";")),
        ("p.csv", TABLE.rename(columns={"Prompt": "question"}).to_csv(index=False)),
        ("p.jsonl", "\n".join(map(json.dumps, CHATS))),
        ("p.json", json.dumps(TEXTS)),
    ],
)
def test_prompts_need_no_ids_items_or_families(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    prompts = read_prompts(tmp_path / name)
    assert list(prompts.prompt) == TEXTS
    assert prompts.half.value_counts().to_dict() == {"search": 10, "test": 10}


def test_an_items_prompts_stay_in_one_half(tmp_path):
    rows = pd.DataFrame({"prompt": [f"p{n}" for n in range(60)], "item": [n // 3 for n in range(60)]})
    rows.assign(topic=["a", "A"] * 30).to_csv(tmp_path / "p.csv", index=False)
    prompts = read_prompts(tmp_path / "p.csv")
    assert set(prompts.groupby("item").half.nunique()) == {1} and set(prompts.labels) == {"topic: a"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b"", "0 distinct prompts"),
        ("p.txt", b"one\n" * 50, "1 distinct prompts"),
        ("p.txt", "é\n".encode("cp1252"), "line 1: the text is not UTF-8"),
        ("p.txt", b"a\n" * (limits.EXPLORED_PROMPTS + 1), "over the limit of 5,000"),
        ("p.csv", b"a,b\n1,2\n", "no column 'prompt'"),
        ("p.csv", b"What is a cat?\nWhy is it?\n", "no column 'prompt'"),
        ("p.xlsx", b"PK", "Save it as"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_explored_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        read_prompts(tmp_path / name)


def test_the_shipped_prompts_are_many_and_varied():
    prompts = read_prompts(SHIPPED)
    labels = prompts.labels.str.split("\n").explode().value_counts()
    assert len(prompts) == 1080 and len(labels) == 20 + 9 + 9 + 6 and labels.min() >= 44
