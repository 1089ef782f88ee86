"""Reading a Parquet file's rows, once its unpacked size is known to be within the limit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mapdiff.data import limits
from mapdiff.errors import Refusal

BATCH_ROWS = 256


def parquet_rows(path: Path, most: int) -> Iterator[tuple[int, Any]]:
    limits.enforce(path, path.stat().st_size, limits.TABLE_BYTES, "bytes", limits.SMALLER)
    try:
        _check_size(path, most)
        with pq.ParquetFile(path) as file:
            yield from enumerate(
                (row for batch in file.iter_batches(BATCH_ROWS) for row in batch.to_pylist()), 1
            )
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"{path} is not a whole Parquet file ({error}). Write or copy it again.") from None


def _check_size(path: Path, most: int) -> None:
    """The metadata counts a repeated text once, so the dictionaries are read too, and left packed."""
    meta = pq.read_metadata(path)
    limits.enforce_rows(path, meta.num_rows, most)
    groups = list(map(meta.row_group, range(meta.num_row_groups)))
    size = sum(group.total_byte_size for group in groups)
    limits.enforce(path, size, limits.TABLE_BYTES, "unpacked bytes", limits.SMALLER)
    columns = [group.column(index) for group in groups for index in range(meta.num_columns)]
    packed = list({column.path_in_schema for column in columns if column.has_dictionary_page})
    size = 0
    with pq.ParquetFile(path, read_dictionary=packed) as file:
        for group in range(len(groups)):
            for batch in file.iter_batches(BATCH_ROWS * 16, [group]):
                size += sum(map(_unpacked_bytes, batch.columns))
                limits.enforce(path, size, limits.TABLE_BYTES, "unpacked bytes", limits.SMALLER)


def _unpacked_bytes(array: Any) -> int:
    if isinstance(array, pa.DictionaryArray) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_bytes, array.flatten()))
    return _unpacked_bytes(array.values) if hasattr(array, "values") else array.nbytes
