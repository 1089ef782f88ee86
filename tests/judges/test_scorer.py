"""A Python scorer: the files that are sealed with it, the modules that it imports, and its errors."""

import sys

import pandas as pd
import pytest

from mapdiff.errors import Refusal
from mapdiff.files import sha256
from mapdiff.judges import scorer_files
from mapdiff.judges.dispatch import identity, score
from mapdiff.plan.instrument import PythonSettings

SETTINGS = PythonSettings(function="scorer.py:score")
PLAN = '[data]\nprompts = "bank.csv"\n[checkpoints]\npre = { model = "models/pre" }\n'
ANSWERS = pd.DataFrame({"id": ["q1", "q2"], "prompt": "Hi", "text": ["a", "b"], "cut_off": False}).assign(
    question=None, claim=None, truth=None
)
USERS = {
    "words.txt": "a",
    "lists/en.csv": "word\nmaybe\n",
    "helper.py": "from rules import stems",
    "rules/stems.py": "TABLE = 'stems.json'",
    "stems.json": "{}",
}
NEVER_SEALED = {
    **dict.fromkeys(["history.jsonl", "seals/001-plan.json", "used/001.json", "reviews/001-plan.txt"], "{}"),
    **dict.fromkeys(["review-packet/scorer.txt", "frozen/saes/cfg.json", ".cache/a.json", ".env"], "{}"),
    **dict.fromkeys(["runs/a/ledger.jsonl", "runs/a/claims.json", "found/exploration.json"], "{}"),
    **dict.fromkeys(["second/prereg.toml", "second/words.txt", "env/pyvenv.cfg", "env/site.py"], ""),
    **dict.fromkeys(["__pycache__/helper.pyc", "run.log", "slurm-1.out", "words.txt~", "README.md"], ""),
    **dict.fromkeys(["bank.csv", "models/pre/config.json"], "{}"),
    "sheet.csv": "Labelled by me\nlabel_id;answer;label\nr1;Yes;1\n",
    "scored.jsonl": '{"prompt": "Hi", "answer": "Yes", "score": 1, "raw": "1"}',
}


def study_with(folder, files):
    for name, text in ({"prereg.toml": PLAN} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def scores(study, **options):
    return score(SETTINGS, study, ANSWERS, study / ".cache", **options)


@pytest.mark.parametrize(
    ("code", "sealed"),
    [
        ("import re", []),
        ("pandas.read_csv('study/lists/' + language)", ["lists/en.csv"]),
        ("def score():\n    import helper", ["helper.py", "rules/stems.py", "stems.json"]),
        ("Path(__file__).with_name(name)", sorted(USERS)),
        ("Path(__file__).parent.glob('*.md')", ["README.md", *sorted(USERS)]),
        ("open('.env')", sorted(USERS)),
    ],
)
def test_what_a_scorer_may_read_is_sealed_and_nothing_else(tmp_path, code, sealed):
    study = study_with(tmp_path, USERS | NEVER_SEALED | {"scorer.py": code})
    (study / "lists/loop").symlink_to(study)
    assert scorer_files.hashes(SETTINGS, study) == {
        name: sha256((study / name).read_bytes()) for name in sealed
    }
    assert scorer_files.contents(SETTINGS, study).keys() == {"scorer.py", *sealed}


def test_a_scorer_in_its_own_folder_is_sealed_with_that_folder_and_what_it_names(tmp_path):
    files = {
        "judge/rule.py": "open(here / '../words.txt')",
        "judge/more.txt": "",
        "words.txt": "",
        "mine.txt": "",
    }
    settings = PythonSettings(function="./judge/rule.py:score")
    assert scorer_files.sealed_names(settings, study_with(tmp_path, files)) == ["judge/more.txt", "words.txt"]


def test_a_referee_gets_no_file_that_may_hold_held_out_prompts(tmp_path):
    files = {
        "scorer.py": "open('words.txt'), open('bank.csv')",
        "words.txt": "",
        "bank.csv": "",
        "draft.csv": "",
    }
    assert scorer_files.names_for_review(SETTINGS, study_with(tmp_path, files)) == ["words.txt"]


def test_a_record_carries_small_text_files_that_match_their_sealed_hashes(tmp_path):
    files = {"a.txt": "a\r\n", "b.lexicon": "b\r\n", "weights.bin": "\0", "long.txt": "x" * (2**20 + 1)}
    study = study_with(tmp_path, files | {"scorer.py": "import os"})
    hashes = scorer_files.hashes(SETTINGS, study)
    copies = scorer_files.texts(list(hashes), study)
    assert hashes.keys() == files.keys() and copies.keys() == {"a.txt", "b.lexicon"}
    assert all(sha256(content) == hashes[name] for name, content in copies.items())


def test_a_scorer_without_files_keeps_its_identity(tmp_path):
    study = study_with(tmp_path, USERS | {"scorer.py": "import re\r\n"})
    assert identity(SETTINGS, study) == "python:scorer.py:score#" + sha256("import re\n")[:12]


def test_no_score_is_served_from_before_a_file_or_module_changed(tmp_path):
    code = "def score(prompt, answer):\n    import helper\n    return helper.WORD == answer"
    reads = "WORD = open(__file__.replace('helper.py', 'words.txt')).read()"
    study = study_with(tmp_path, {"scorer.py": code, "helper.py": reads, "words.txt": "a"})
    assert scores(study).score.tolist() == [1, 0]
    (study / "words.txt").write_text("b")
    assert scores(study).score.tolist() == [0, 1]
    (study / "helper.py").write_text(reads.replace("read()", "name  "))
    assert scores(study).score.tolist() == [0, 0]
    assert "helper" not in sys.modules and str(study) not in sys.path


@pytest.mark.parametrize(
    ("fault", "raw"),
    [
        (
            "open(__file__ + 'x')",
            "raised FileNotFoundError: [Errno 2] No such file or directory: 'scorer.pyx'",
        ),
        ("getattr(prompt, '\\ud800')", "no attribute '\\ud800'"),
        ("exit(3)", "raised SystemExit: 3 (line 2)"),
        ("float('nan')", "returned nan"),
    ],
)
def test_an_error_stops_the_scoring_only_while_mending_it_is_free(tmp_path, capsys, fault, raw):
    code = f"def score(prompt, answer):\n    return {fault} if answer == 'b' else 1"
    study = study_with(tmp_path, {"scorer.py": code})
    for _ in range(2):  # the cache hides no error from a later call
        table = scores(study, heldout=True)
        assert table.score.fillna(-1).tolist() == [1, -1] and raw in table.raw[1]
        assert "failed on 1 of 2 answers" in capsys.readouterr().out
        with pytest.raises(Refusal, match="q2, with the answer 'b'"):
            scores(study)


def test_a_passing_fault_is_not_kept(tmp_path, monkeypatch):
    code = "import os\ndef score(prompt, answer):\n    return float(os.environ['MADE_UP_SCORE'])"
    study = study_with(tmp_path, {"scorer.py": code})
    assert scores(study, heldout=True).score.isna().all()
    monkeypatch.setenv("MADE_UP_SCORE", "0.5")
    assert scores(study, heldout=True).score.tolist() == [0.5, 0.5]
