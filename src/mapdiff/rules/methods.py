"""The rules of each method version."""

from mapdiff.errors import Refusal
from mapdiff.rules.interface import Rules
from mapdiff.rules.method1 import claims, hypotheses, schemas

METHODS = {
    1: Rules(hypotheses.HYPOTHESES, hypotheses.touched, schemas.schema_of, claims.decide, claims.cited_tables)
}


def rules_of(method: int) -> Rules:
    if method not in METHODS:
        raise Refusal(f"This mapdiff does not have method {method!r}. Upgrade mapdiff.")
    return METHODS[method]
