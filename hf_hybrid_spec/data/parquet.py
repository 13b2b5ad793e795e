"""The rows of a Parquet file, through pyarrow."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.files import check_size, reading_as
from hf_hybrid_spec.data.tables import Row
from hf_hybrid_spec.storage.extras import import_extra

_BATCH_ROWS = 16


def parquet_rows(path: Path, most_bytes: float) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with open(path, "rb") as source:
        with reading_as(path, "a Parquet file"):
            file = parquet.ParquetFile(source)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups), most_bytes)
        with reading_as(path, "a Parquet file"):
            rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
            yield from enumerate(map(plain, rows), 1)


def plain(value: Any) -> Any:
    """A cell as JSON would hold it. Arrow fills the keys that a row lacks with None or NaN."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, dict):
        cells = {key: plain(cell) for key, cell in value.items()}
        return {key: cell for key, cell in cells.items() if cell is not None}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
