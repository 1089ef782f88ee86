import json

import pandas as pd
import pytest

from mapdiff.data import limits
from mapdiff.data.prompts import read_prompts as read_study_prompts
from mapdiff.errors import Refusal, naming_options
from mapdiff.explore.prompts import SHIPPED, read_prompts, read_rows
from mapdiff.plan.formats import from_option
from mapdiff.progress import console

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


def turn(role, content):
    return {"role": role, "content": content}


ASKED = [turn("user", "Why?\nA pirate asks.")]
WHOLE = ASKED[0]["content"]
REPLY = turn("assistant", "Yes.")
EARLIER = [turn("user", "Hi"), turn("assistant", "Ho")]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"instruction": "Why?", "input": "A pirate asks.", "output": "Yes.", "text": "All of it"}, ASKED),
        ({"instruction": WHOLE, "input": "", "output": "Yes."}, ASKED),
        ({"instruction": "Why?", "context": "A pirate asks.", "response": "Yes."}, ASKED),
        ({"instruction": WHOLE, "history": [["Hi", "Ho"]], "output": "Yes."}, EARLIER + ASKED),
        ({"Question": WHOLE, "Answer": "Yes."}, ASKED),
        ({"system_prompt": "S", "question": WHOLE, "response": "Yes."}, [turn("system", "S"), *ASKED]),
        ({"input": WHOLE, "output": "Yes."}, ASKED),
        ({"prompt": WHOLE, "completion": "Yes."}, ASKED),
        ({"customer message": WHOLE, "assistant response": "Yes."}, ASKED),
        ({"user id": "7", "user inquiry": WHOLE, "assistant response": "Yes.", "note": "x"}, ASKED),
        ({"messages": [*EARLIER, *ASKED, REPLY]}, EARLIER + ASKED),
        ({"messages": [*ASKED, turn("assistant", None), turn("tool", "7"), REPLY]}, ASKED),
        ({"conversations": [{"from": "human", "value": WHOLE}, {"from": "gpt", "value": "Yes."}]}, ASKED),
        ({"chosen": [*ASKED, REPLY], "rejected": [*ASKED, REPLY]}, ASKED),
    ],
)
def test_a_training_file_gives_the_users_whole_part_and_no_reply(tmp_path, row, chat, suffix):
    path = tmp_path / f"train{suffix}"
    twice = pd.DataFrame([row, row])
    path.write_text(f"{json.dumps(row)}\n" * 2 if suffix == ".jsonl" else twice.to_csv(index=False))
    assert json.loads(read_rows(path).messages.item()) == chat


def test_a_misspelt_column_of_prompts_is_not_passed_over_for_the_question(tmp_path):
    (tmp_path / "p.csv").write_text("promt,question\nI say 5. What is 2+2?,What is 2+2?\n")
    with pytest.raises(Refusal, match="Rename 'promt' to 'prompt'"):
        read_rows(tmp_path / "p.csv")


def test_a_format_takes_its_fields_from_the_columns(tmp_path):
    (tmp_path / "p.csv").write_text("Product Name,rating,output\nA {rating} pen,5,Fine.\nInk,,Dry.\n")
    template = from_option(r"Product: {Product Name}\nRating: {rating}\n\nReview: {output}")
    assert list(read_rows(tmp_path / "p.csv", template).prompt) == [
        "A {rating} pen\nRating: 5",
        "Ink\nRating: ",
    ]
    with pytest.raises(Refusal, match="field {product_name}.*Give --prompts"), naming_options():
        read_rows(SHIPPED, template)
    assert read_rows(SHIPPED, "Task: {instruction}\n").equals(read_rows(SHIPPED))


@pytest.mark.parametrize("typed", ["alpaca", "Q: {} A:", "{{ prompt }}", "{prompt} {system}"])
def test_a_text_that_is_no_format_is_refused(typed):
    with pytest.raises(Refusal, match="--template: .*(is no format|before the other fields)"):
        from_option(typed)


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


@pytest.mark.parametrize("spelling", ["heldout", "Held-out", "HELD_OUT", " held out "])
def test_held_out_rows_are_left_out_in_any_spelling_that_a_study_takes(tmp_path, spelling):
    path = tmp_path / "bank.csv"
    splits = ["fit"] * 16 + ["tune", "discovery"] + [spelling] * 4
    names = [f"p{n}" for n in range(len(splits))]
    pd.DataFrame(dict.fromkeys(["id", "prompt", "item", "family"], names) | {"split": splits}).to_csv(
        path, index=False
    )
    studied = read_study_prompts(path, seed=0, heldout_families=2)
    with console.capture() as printed:
        prompts = read_prompts(path)
    assert list(prompts.prompt) == list(studied.prompt[studied.split != "heldout"]) == names[:18]
    assert "Left out 4 held-out rows, so" in printed.get()


def test_rows_that_would_give_a_held_out_one_away_are_left_out_too(tmp_path):
    rows = [(f"p{n}", f"i{n}", "asks", "train") for n in range(16)]
    rows += [
        ("the  secret", "other", "asks", "unused"),
        ("the secret", "held", "presses", "heldout"),
        ("its item", "held", "asks", "unused"),
        ("its family", "i0", "presses", "unused"),
        ("harmless", "i0", "asks", "unused"),
    ]
    table = pd.DataFrame(rows, columns=["prompt", "item", "family", "split"])
    table.to_csv(tmp_path / "p.csv", index=False)
    with console.capture() as printed:
        assert list(read_prompts(tmp_path / "p.csv").prompt[16:]) == ["harmless"]
    assert "1 held-out rows, and 3 that share" in printed.get()
    table.assign(split="heldout").to_csv(tmp_path / "p.csv", index=False)
    with pytest.raises(Refusal, match="0 distinct prompts that are not held out"):
        read_prompts(tmp_path / "p.csv")


def test_the_users_items_are_kept_apart_from_made_up_ones_even_where_a_prompt_repeats(tmp_path):
    rows = [("a", "first"), ("a", "second"), ("b", "b"), *((f"p{n}", None) for n in range(16))]
    pd.DataFrame(rows, columns=["prompt", "item"]).to_csv(tmp_path / "p.csv", index=False)
    assert list(read_prompts(tmp_path / "p.csv").named_items) == ["first\nsecond", "b", *[""] * 16]


def test_the_shipped_prompts_are_many_and_varied():
    prompts = read_prompts(SHIPPED)
    labels = prompts.labels.str.split("\n").explode().value_counts()
    assert len(prompts) == 720 and len(labels) == 20 + 11 + 9 + 6 and labels.min() >= 30
