"""The code hash sees all code that runs, and nothing else."""

import pytest
from studies import other_code

from mapdiff.codehash import analysis_hash, hash_of, imported_by

HASHES = (
    "from mapdiff.codehash import *;"
    "print(analysis_hash(), hash_of(imported_by('mapdiff.stats.ridge')), sep='\\n')"
)
RIDGE = "stats/ridge.py"


def hashes(folder, edits):
    done = other_code(folder, edits)("-c", HASHES)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def appended(text):
    return lambda old: f"{old}\n{text}\n"


def test_comments_docstrings_formatting_and_front_ends_do_not_count(tmp_path):
    def restyled(old):
        import ast

        return f'"""Other words."""\n# A remark.\n{ast.unparse(ast.parse(old))}\n'.replace("\n", "\r\n")

    edits = {RIDGE: restyled, "cli.py": appended("X = 1"), "report/text.py": appended("X = 1")}
    assert hashes(tmp_path, edits) == [analysis_hash(), hash_of(imported_by("mapdiff.stats.ridge"))]


@pytest.mark.parametrize(
    ("name", "counts_for_ridge"),
    [
        ("__init__.py", True),
        ("stats/__init__.py", True),
        ("stats/arrays.py", True),
        ("method/new.py", False),
        ("explore/behaviors.py", False),
    ],
)
def test_code_counts_wherever_it_is(tmp_path, name, counts_for_ridge):
    whole, ridge = hashes(tmp_path, {name: appended("X = 1")})
    assert whole != analysis_hash()
    assert (ridge != hash_of(imported_by("mapdiff.stats.ridge"))) == counts_for_ridge


@pytest.mark.parametrize(
    "statement",
    [
        "import mapdiff.report.extra",
        "from ..report import extra",
        "from ..report.extra import X",
        "def later():\n    from mapdiff.report.extra import X",
    ],
)
def test_every_kind_of_import_is_followed(tmp_path, statement):
    one, two = (
        hashes(tmp_path / str(x), {RIDGE: appended(statement), "report/extra.py": appended(f"X = {x}")})
        for x in (1, 2)
    )
    assert one[0] != two[0] and one[1] != two[1]


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("1", "1.0"),
        ("1", "'1'"),
        ("[0]", "[]"),
        ("['']", "[]"),
        ("{**a, b: c}", "{b: a, **c}"),
        ("a[1:]", "a[:1]"),
        ("f'{a!r}'", "f'{a}'"),
    ],
)
def test_similar_expressions_differ(tmp_path, one, two):
    first, second = (
        hashes(tmp_path / str(n), {RIDGE: appended(f"X = {x}")}) for n, x in enumerate((one, two))
    )
    assert first != second


def test_messages_progress_downloads_and_workers_do_not_count(tmp_path):
    before = "def work(rows):\n    for row in track(rows, 'a'):\n        raise Refusal('a')"
    after = (
        "from mapdiff.progress import console\n"
        "def work(rows):\n    console.print('b')\n    for row in track(rows, 'b'):\n"
        "        raise Refusal(f'{row}')"
    )
    plumbing = dict.fromkeys(("runtime/remote.py", "progress.py", "runner/ray_cluster.py"), appended("X = 1"))
    first = hashes(tmp_path / "first", {RIDGE: appended(before)})
    assert hashes(tmp_path / "second", {RIDGE: appended(after)} | plumbing) == first
    assert hashes(tmp_path / "third", {RIDGE: appended(before.replace("(rows, ", "(rows[1:], "))}) != first
