"""Tables to bytes and back, through their schemas."""

import io
import json
from functools import lru_cache
from pathlib import Path

import pandas as pd
import pandera.pandas as pa

from mapdiff.errors import Refusal
from mapdiff.record.schemas import schema_of

REMEMBERED_BYTES = 2**19
# A spreadsheet runs a cell that starts with one of these. A leading quote keeps it text.
FORMULA = r"^(?=['=+\-@\t\r])"

Schema = pa.DataFrameSchema | None  # None: the schema that is registered for the name


def validated(name: str, table: pd.DataFrame, schema: Schema = None) -> pd.DataFrame:
    schema = schema or schema_of(name)
    if table.empty:
        table = pd.DataFrame(columns=list(schema.columns))
    defaults = {key: c.default for key, c in schema.columns.items() if c.default is not None}
    table = table.assign(**{key: value for key, value in defaults.items() if key not in table})
    for column in _columns(schema, "bool"):
        if not table[column].isin([True, False]).all():
            raise ValueError(f"{column} holds something other than true and false")
    return schema.validate(table.reset_index(drop=True))[list(schema.columns)]


def table_bytes(name: str, table: pd.DataFrame, schema: Schema = None) -> bytes:
    schema = schema or schema_of(name)
    table = validated(name, table, schema)
    if name.endswith(".parquet"):
        return table.to_parquet(index=False)
    if name.endswith(".jsonl"):  # the same bytes under every library version, since a seal hashes them
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    for column in _columns(schema, "bool"):
        table[column] = table[column].map({True: "true", False: "false"})
    for column in _columns(schema, "string"):
        table[column] = table[column].str.replace(FORMULA, "'", regex=True)
    return table.to_csv(index=False, lineterminator="\r\n").encode()


def parse_table(name: str, content: bytes, schema: Schema = None) -> pd.DataFrame:
    schema = schema or schema_of(name)
    if name.endswith(".parquet"):
        table = pd.read_parquet(io.BytesIO(content))
    elif name.endswith(".jsonl"):
        table = pd.DataFrame([json.loads(line) for line in content.splitlines()], dtype=object)
    else:
        words = dict.fromkeys(_columns(schema, "string"), "string")
        table = pd.read_csv(io.BytesIO(content), dtype=words, keep_default_na=False, na_values=[""])
        table = table.assign(
            **{column: table[column].str.removeprefix("'") for column in words if column in table}
        )
    return validated(name, table, schema)


def load_table(name: str, path: Path, schema: Schema = None) -> pd.DataFrame:
    content = path.read_bytes()
    try:
        if schema is None and len(content) <= REMEMBERED_BYTES:
            return _remembered(name, content).copy()
        return parse_table(name, content, schema)
    except (ValueError, KeyError, pa.errors.SchemaError, pa.errors.SchemaErrors) as error:
        raise Refusal(f"{path} does not pass its schema: {error}. Restore it, or make it again.") from None


@lru_cache(maxsize=128)
def _remembered(name: str, content: bytes) -> pd.DataFrame:
    """Many stages read the same small tables, and validating one costs more than parsing it."""
    return parse_table(name, content)


def _columns(schema: pa.DataFrameSchema, dtype: str) -> list[str]:
    return [name for name, column in schema.columns.items() if str(column.dtype).startswith(dtype)]
