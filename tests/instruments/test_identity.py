"""An instrument's identity, and so its validation record, follows the code of its rules."""

import pytest
from studies import other_code

from mapdiff import shipped
from mapdiff.instruments import dispatch

ASK = """
from pathlib import Path
from mapdiff.instruments.dispatch import identity
from mapdiff.instruments.validation_record import find_record
from mapdiff.plan.instrument import FactualSettings
settings = FactualSettings(kind="factual")
print(identity(settings, Path()), find_record(settings, Path()) is not None)
"""


def test_the_released_rules_are_unchanged():
    assert {kind: dispatch.rules_hash(kind) for kind in dispatch.RELEASED_RULES} == dispatch.RELEASED_RULES


@pytest.mark.parametrize(
    ("name", "line", "kept"),
    [
        ("factual.py", "# A remark.", True),
        ("matching.py", "def mentions(*_): return True", False),
        ("nli.py", "MORE = 1", False),
    ],
)
def test_a_changed_rule_loses_the_validation_record(tmp_path, name, line, kept):
    python = other_code(tmp_path / "src", {f"instruments/{name}": lambda text: f"{text}{line}\n"})
    (tmp_path / "validation").symlink_to(shipped.folder("validation"))
    done = python("-c", ASK)
    assert done.stdout.split()[1:] == [str(kept)], done.stderr
