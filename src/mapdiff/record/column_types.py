"""The kinds of column that stored tables have."""

from typing import Any

import pandera.pandas as pa


def _of(dtype: Any, names: str, *checks: pa.Check, nullable: bool = False) -> dict[str, pa.Column]:
    return {name: pa.Column(dtype, list(checks), nullable=nullable) for name in names.split()}


def text(names: str, *allowed: str, nullable: bool = False) -> dict[str, pa.Column]:
    return _of("string", names, *([pa.Check.isin(allowed)] if allowed else []), nullable=nullable)


def counts(names: str) -> dict[str, pa.Column]:
    return _of("int64", names, pa.Check.ge(0))


def numbers(names: str) -> dict[str, pa.Column]:
    """NaN stands for a figure that could not be estimated."""
    return _of("float64", names, nullable=True)


def finite(names: str) -> dict[str, pa.Column]:
    return _of("float64", names, pa.Check(lambda values: values.abs() < float("inf"), name="finite"))


def shares(names: str) -> dict[str, pa.Column]:
    return _of("float64", names, pa.Check.between(0, 1), nullable=True)


def flags(names: str) -> dict[str, pa.Column]:
    """Boolean columns. They are not nullable, since a missing value would be coerced to true."""
    return _of("bool", names)


def estimates(names: str) -> dict[str, pa.Column]:
    return numbers(" ".join(f"{name} {name}_low {name}_high" for name in names.split()))


def table(key: str, *groups: dict[str, pa.Column]) -> pa.DataFrameSchema:
    columns = {name: column for group in groups for name, column in group.items()}
    return pa.DataFrameSchema(columns, unique=key.split(), strict=True, coerce=True)
