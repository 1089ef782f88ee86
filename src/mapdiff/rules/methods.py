"""The rules of each method version."""

from mapdiff.errors import Refusal
from mapdiff.rules.interface import Rules
from mapdiff.rules.method1 import claims as claims1
from mapdiff.rules.method1 import hypotheses as hypotheses1
from mapdiff.rules.method1 import schemas as schemas1
from mapdiff.rules.method2 import claims as claims2
from mapdiff.rules.method2 import hypotheses as hypotheses2
from mapdiff.rules.method2 import schemas as schemas2

METHODS = {
    1: Rules(
        hypotheses1.HYPOTHESES, hypotheses1.touched, schemas1.schema_of, claims1.decide, claims1.cited_tables
    ),
    2: Rules(
        hypotheses2.HYPOTHESES, hypotheses2.touched, schemas2.schema_of, claims2.decide, claims2.cited_tables
    ),
}


def rules_of(method: int) -> Rules:
    if method not in METHODS:
        raise Refusal(f"This mapdiff does not have method {method!r}. Upgrade mapdiff.")
    return METHODS[method]
