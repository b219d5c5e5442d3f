"""The rows of a polars frame, and of a Parquet file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grpohub as gh
from grpohub_dataset import limits
from grpohub_dataset.hub import BATCH_ROWS, batch_rows
from grpohub_dataset.labels import with_labels
from grpohub_dataset.values import Row, first_line, numbered


def rows_of_frame(table: Any) -> Iterator[dict[str, Any]]:
    """The rows of a polars LazyFrame."""
    return _rows_of_batches(table.collect_batches(chunk_size=BATCH_ROWS))


def read_parquet(path: Path) -> Iterator[Row]:
    import polars as pl

    try:
        table = pl.scan_parquet(path, glob=False)
        count = table.select(pl.len()).collect().item()
        if count > limits.MAX_ROWS:
            raise gh.UsageError(f"{path} has over {limits.MAX_ROWS:,} rows; use a sample of them.")
        size = batch_rows(count, path.stat().st_size)
        can_stream = count > size and _pyarrow_agrees(path, table.collect_schema())
        batches = _streamed(path, size) if can_stream else table.collect_batches(chunk_size=size)
        rows = _rows_of_batches(batches)
        yield from numbered(path, with_labels(rows, _hub_features(pl.read_parquet_metadata(path))))
    except (pl.exceptions.PolarsError, OSError) as error:
        raise _unreadable(path, error) from error


def _pyarrow_agrees(path: Path, schema: Any) -> bool:
    """Whether pyarrow gives each column the name, type and values that polars does."""
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet

    try:
        stored = pyarrow.parquet.read_metadata(path).schema
        theirs = pyarrow.parquet.read_schema(path)
        # Spark's timestamps overflow in other ways, and polars renames a column that has no name.
        if "" in schema or any(column.physical_type == "INT96" for column in stored):
            return False
        # polars cannot take such numbers from pyarrow, though it gives their type.
        if any("decimal256" in str(kind) for kind in theirs.types):
            return False
        return bool(pl.Schema(theirs) == schema)
    except (pa.ArrowException, pl.exceptions.PolarsError, OSError):
        return False


def _streamed(path: Path, size: int) -> Iterator[Any]:
    """polars would hold several whole row groups, and pandas puts a million rows into each."""
    import polars as pl
    import pyarrow as pa
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(size, use_threads=False):
                batch.validate(full=True)  # polars would crash on text that is not UTF-8.
                yield pl.from_arrow(batch)
    except pa.ArrowException as error:
        raise _unreadable(path, error) from error


def _rows_of_batches(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    import polars as pl

    # Through text, or a float32's 0.1 would become 0.10000000149011612.
    widened = pl.col(pl.Float32).cast(pl.String).cast(pl.Float64)
    for batch in batches:
        buffer_size = min(512, batch_rows(len(batch), batch.estimated_size()))
        yield from batch.with_columns(widened).iter_rows(named=True, buffer_size=buffer_size)


def _hub_features(metadata: dict[str, str]) -> Any:
    """The features that `datasets` records in a Parquet file, if it wrote this one."""
    try:
        return json.loads(metadata["huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return None


def _unreadable(path: Path, error: Exception) -> gh.UsageError:
    return gh.UsageError(f"cannot read {path}: {first_line(error)}")
