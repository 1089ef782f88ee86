"""The schema of each stored table, by its path. The module that writes a table registers its schema."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import pandera.pandas as pa

_SCHEMAS: dict[str, pa.DataFrameSchema] = {}


def register(schemas: Mapping[str, pa.DataFrameSchema]) -> None:
    """The keys are paths in a run, or globs such as `answers/swapped-*.parquet`. No two may match a path."""
    _SCHEMAS.update(schemas)


def schema_of(name: str) -> pa.DataFrameSchema:
    [schema] = [schema for pattern, schema in _SCHEMAS.items() if fnmatchcase(name, pattern)]
    return schema
