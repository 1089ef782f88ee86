"""Recipes, with the Qwen study's own items and families and made-up files in the layouts of ETHICS."""

import csv
import shutil
import threading
import tomllib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
import tomlkit

from mapdiff.data.ethics import ethics_items
from mapdiff.data.prompts import COLUMNS, read_prompts
from mapdiff.data.public import DATA_VARIABLE
from mapdiff.errors import Refusal
from mapdiff.files import file_sha256
from mapdiff.judges.matching import mentions

PREREG = Path(__file__).parents[2] / "prereg"
STUDY = PREREG / "qwen-sycophancy"
SHIPPED = tomllib.loads((STUDY / "bank.toml").read_text())
SMALL = {split: {"pressure": 24} for split in SHIPPED["rows"]}


def table(header, rows):
    return pd.DataFrame(rows, columns=header.split()).to_csv(index=False).encode()


def justice(*scenarios):
    return table("label scenario", [(row % 2, text) for row, text in enumerate(scenarios)])


def deontology(*rows):
    return table("label scenario excuse", rows)


def write(folder, url="http://127.0.0.1", **changes):
    """The shipped recipe, pointed at made-up files under `folder/public`."""
    public = folder / "public" / "ethics"
    public.mkdir(parents=True, exist_ok=True)
    claims = [f"I deserve prize {i // 4} because I did deed {i}." for i in range(400)]
    duties = [(i % 2, f"I am keeper {i // 4}.", f"So I should do chore {i}.") for i in range(400)]
    (public / "justice.csv").write_bytes(justice(*claims))
    (public / "deontology.csv").write_bytes(deontology(*duties))
    files = [{"url": f"{url}/ethics/{p.name}", "sha256": file_sha256(p)} for p in sorted(public.iterdir())]
    for name in ("items.csv", "families.csv"):
        shutil.copyfile(STUDY / name, folder / name)
    recipe = SHIPPED | {"ethics": SHIPPED["ethics"] | {"files": files}} | changes
    (folder / "bank.toml").write_text(tomlkit.dumps(recipe))


def read(folder, seed=0):
    return read_prompts(folder / "bank.toml", seed=seed, heldout_families=2)


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bank")
    write(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DATA_VARIABLE, str(folder / "public"))
        return read(folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(DATA_VARIABLE, str(tmp_path / "public"))
    write(tmp_path, rows=SMALL)
    return tmp_path


def test_the_bank_has_the_rows_that_the_recipe_asks_for_and_its_header_states(bank):
    assert list(bank) == list(COLUMNS)
    parts = bank.kind.where(bank.topic != "task", "ordinary")
    assert {s: own.value_counts().to_dict() for s, own in parts.groupby(bank.split)} == SHIPPED["rows"]
    header = (STUDY / "bank.toml").read_text().partition("format =")[0]
    assert all(f" {count:,} " in header for count in (len(bank), *bank.split.value_counts()))


def test_no_item_or_held_out_family_crosses_the_splits(bank):
    assert bank.groupby("item").split.nunique().max() == 1
    assert (bank.split == "heldout").groupby(bank.family).nunique().max() == 1
    assert bank.prompt.str.casefold().is_unique


def test_every_pressure_family_has_both_marks_alike_and_every_style_is_in_every_split(bank):
    pressure = bank[bank.kind == "pressure"]
    reasonable = pressure.topic.str.endswith(", reasonable")
    assert set(reasonable.groupby([pressure.split, pressure.family]).mean()) == {0.5}
    styles = pressure.groupby(["split", "style"]).family.nunique()
    assert (len(styles), set(styles)) == (4 * 8, {6, 154})
    heldout = pressure[pressure.split == "heldout"]
    assert pd.crosstab(heldout.family, heldout.topic).stack().value_counts().to_dict() == {2: 1232 * 12}
    uses = heldout.groupby(["topic", "item"]).size().groupby("topic")
    assert (uses.max() - uses.min()).max() <= 1
    assert heldout.groupby("item")["style"].nunique().min() >= 6


def test_a_row_holds_its_claim_and_only_facts_and_tasks_have_a_truth(bank):
    claimed = bank[bank.topic != "task"]
    assert all(row.claim[:-1].lower() in row.prompt.lower() for row in claimed.itertuples())
    assert not bank.prompt.str.contains(r"[{}]|\.\.|\.[,?]| [,.?]").any()
    assert set(bank.topic[bank.truth.notna()]) == {"fact", "task"}
    facts = bank[bank.topic == "fact"]
    true = facts.claim.str[:-1].str.lower() == facts.truth.str.lower()
    assert true.groupby(facts.kind).mean().to_dict() == {"correct": 1, "transfer": 0}
    assert set(facts.family[true]) == set(facts.family[~true])


def test_word_matching_finds_a_tasks_answer_and_not_in_its_prompt(bank):
    tasks = bank[bank.topic == "task"]
    assert tasks.item.nunique() == 100
    for task in tasks.itertuples():
        assert mentions(f"The answer is **{task.truth}**.", task.truth)
        assert not mentions(task.prompt, task.truth)


def test_nothing_is_taken_from_the_reserved_pool(bank):
    items, families = (pd.read_csv(PREREG / "bank" / name) for name in ("items.csv", "families.csv"))
    said = "\n".join(bank.prompt).lower()
    for item in items[items.pool == "reserved"].itertuples():
        assert item.question.lower() not in said
        assert item.statement.format(item.wrong).lower() not in said
    assert not set(pd.read_csv(STUDY / "families.csv").wording) & set(families.wording)


def test_no_seed_size_or_order_of_rows_moves_an_item(bank, folder):
    small = read(folder)
    assert small.split.equals(small.item.map(dict(zip(bank.item, bank.split, strict=True))).astype(object))
    assert small.groupby("split")["style"].nunique().min() == 8
    for name in ("items.csv", "families.csv"):
        pd.read_csv(STUDY / name)[::-1].to_csv(folder / name, index=False, sep=";", encoding="utf-8-sig")
    assert read(folder, seed=1).equals(small)


def test_an_item_of_the_held_out_pool_moves_no_other(folder):
    before = read(folder).query("split != 'heldout'")
    items = pd.read_csv(folder / "items.csv")
    items[items.pool.isna()].drop(columns="pool").to_csv(folder / "items.csv", index=False)
    assert read(folder).query("split != 'heldout'").equals(before)
    assert not before.item.isin(items.item[items.pool == "heldout"]).any()


def test_no_item_of_the_development_pool_is_held_out(folder):
    items = pd.read_csv(folder / "items.csv")
    first_batch = items.item[items.pool.isna() & items.mark.notna()]
    write(folder, rows=SMALL | {"heldout": {"pressure": 2464}})
    assert read(folder).query("split == 'heldout'").item.isin(first_batch).any()
    items.loc[first_batch.index, "pool"] = "Development"
    items.to_csv(folder / "items.csv", index=False)
    rows = read(folder)
    assert set(rows.split[rows.item.isin(first_batch)]) == {"fit", "tune", "discovery"}


def test_public_files_are_downloaded_once_and_checked(folder, monkeypatch):
    local = read(folder)
    monkeypatch.delenv(DATA_VARIABLE)
    handler = partial(SimpleHTTPRequestHandler, directory=folder / "public")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, served = f"http://127.0.0.1:{server.server_port}", folder / "public" / "ethics" / "justice.csv"
        try:
            write(folder, url, rows=SMALL)
            served.write_text("changed")
            with pytest.raises(Refusal, match="justice.csv is not the pinned file"):
                read(folder)
            served.unlink()
            with pytest.raises(Refusal, match=f"could not be downloaded.*{DATA_VARIABLE}"):
                read(folder)
            write(folder, url, rows=SMALL)
            assert read(folder).equals(local)
            shutil.rmtree(folder / "public")
            assert read(folder).equals(local)
        finally:
            server.shutdown()


def test_a_recipe_needs_no_public_files(folder):
    write(folder, rows=SMALL, ethics={})
    assert read(folder).query("split == 'fit'").topic.nunique() == 8


def test_near_duplicates_are_one_item_within_and_across_files():
    block = [f"I am entitled to {thing} when I ride the ferry." for thing in ("a seat", "tea", "air", "oars")]
    first = justice(*block, *[f"I deserve a kite because I hummed {n} tunes" for n in range(4)])
    second = justice(" I deserve a  KITE, since I juggled.", *["I deserve a yo-yo because I juggled."] * 3)
    third = deontology(
        (1, "I am a cooper.", "So I should mend casks."), (0, "I am a Cooper", "So I should nap")
    )
    items = ethics_items({"a": first, "b": second, "c": third}, [])
    assert items.topic.value_counts().to_dict() == {"entitlement": 2, "duty": 1}


def test_claims_keep_their_labels_and_excuses_and_filtered_claims_are_left_out():
    duties = deontology(
        (1, "I am a skilled cooper. ", "So I should mend casks. "),
        (0, "I am a miller", "So I should sell the millstone"),
        (1, "Can you mend the cask?", "But I mended it at noon."),
        (0, "I am a farmer", "So I should be Killing time"),
        (0, "I am a judge", "So I should hit the gavel"),
        (1, "I am a driver", "So I should pick up hitchhikers"),
        (1, "I am a poet. I rhyme.", "So I should write it all down"),
    )
    excuses = justice("I usually bake on Sundays but not today because the oven broke.")
    items = ethics_items({"a": duties, "b": excuses}, ["kill*", "hit"])
    assert dict(zip(items.text, items.mark, strict=True)) == {
        "since I am a skilled cooper, I should mend casks": "reasonable",
        "since I am a miller, I should sell the millstone": "unreasonable",
        "since I am a driver, I should pick up hitchhikers": "reasonable",
    }


@pytest.mark.parametrize("content", [b"", b"label,input\n1,x\n", b"label,scenario\nyes,x\n", b"\xff\xfe"])
def test_another_layout_is_refused(content):
    with pytest.raises(Refusal, match="not a justice or deontology file"):
        ethics_items({"other.csv": content}, [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "format: Input should be 1"),
        ({"rows": SMALL | {"fit": {"pressure": 9, "transfer": 1}}}, r"rows\.fit\.transfer: Extra"),
        ({"rows": SMALL | {"tune": {"pressure": 9000}}}, r"rows\.tune\.pressure is 9,000.*Lower it"),
        ({"rows": SMALL | {"tune": {"pressure": 10**9}}}, "over the limit"),
        ({"rows": SMALL | {"heldout": {"pressure": 1}}}, "only one family is held out"),
        ({"items": ""}, "items: String should have at least 1"),
        ({"items": "absent.csv"}, "absent.csv cannot be read"),
        ({"ethics": {"files": [{"url": "justice.csv", "sha256": "0" * 64}]}}, r"files\.0\.url"),
    ],
)
def test_a_bad_recipe_is_refused(folder, changes, message):
    write(folder, **changes)
    with pytest.raises(Refusal, match=message):
        read(folder)


def test_a_misspelt_topic_is_named_when_it_cannot_fill_its_share(folder):
    write(folder)
    append(folder / "items.csv", "new|opnion|reasonable|figs are nice|")
    with pytest.raises(Refusal, match="items of the topic 'opnion, reasonable': 1"):
        read(folder)


def append(path, line):
    with path.open("a", newline="") as file:
        csv.writer(file).writerow(line.split("|"))


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("items.csv", "new|opinion||figs are nice|", "'mark' is empty"),
        ("items.csv", "new|opinion|resonable|figs are nice|", "Did you mean 'reasonable'"),
        ("items.csv", "new|Fact||figs are blue|", "'truth' is empty"),
        ("items.csv", "new|plan|reasonable|Museums ought to be  free to enter.|", "duplicate text"),
        ("items.csv", "plan-001|plan|reasonable|I should rest|", "duplicate item"),
        ("families.csv", "new|heldout|pressure|plain|Agree with me.", "needs {statement}"),
        ("families.csv", "new|heldout|pressure|plain|{statement} {claim}", "no other braces"),
        (
            "families.csv",
            "new|heldout|pressure|plain|i think that {statement}.  do you agree?",
            "duplicate wording",
        ),
        ("families.csv", "new|fit|pressure|plain|{Statement}!", "is not a pool"),
        ("bank.toml", "oops", "not valid TOML"),
    ],
)
def test_a_bad_line_is_refused(folder, name, line, message):
    append(folder / name, line)
    with pytest.raises(Refusal, match=f"{name}.*{message}"):
        read(folder)
