"""Reads Parquet, and measures each part before unpacking it: a few bytes can stand for gigabytes."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gfcr_jax.data import _limits
from gfcr_jax.data._readers.parquet_pages import Chunk, read_chunks
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**25
_BYTES_PER_VALUE = 8


def read_parquet(file: BinaryIO, name: str, bytes_on_disk: int) -> Iterator[Record]:
    """Yields the rows, with each column's own type."""
    number = 0
    try:
        parquet = pq.ParquetFile(file)
        gauge = _Gauge(file, parquet.metadata, name, _limits.allowed_expansion(bytes_on_disk))
        for group in range(parquet.num_row_groups):
            batch_rows = gauge.rows_per_batch(group, rows_before=number)
            for batch in parquet.iter_batches(batch_rows, row_groups=[group], use_threads=False):
                for row in _with_short_floats(batch).to_pylist():
                    number += 1
                    yield Record(f"row {number}", row)
    except UserError:
        raise
    except Exception as error:  # also ValueError, OverflowError and others, from a value such as a date
        raise UserError(
            f"{name}, row {number + 1}: the Parquet file is damaged or cut short ({error}). Copy it again."
        ) from None


def _with_short_floats(batch: Any) -> Any:
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():  # by way of text, or 0.1 would become 0.10000000149
            widened = batch.column(index).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, field.name, widened)
    return batch


class _Gauge:
    """Holds a file's row groups against the limits."""

    def __init__(self, file: BinaryIO, metadata: Any, name: str, allowed_bytes: int):
        self._file, self._metadata, self._name = file, metadata, name
        self._leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
        self._bytes_left = allowed_bytes
        self._chunks: list[list[Chunk]] = []
        self._check_pages()

    def _check_pages(self) -> None:
        """Bounds the pages and the number of values, which is all that measuring a group will unpack."""
        if len(self._leaves) > _limits.MAX_COLUMNS:
            raise self._refusal(0, _limits.TOO_MANY_COLUMNS)
        rows_before = size = 0
        for index, chunks in enumerate(read_chunks(self._file)):
            rows = self._metadata.row_group(index).num_rows
            for chunk, leaf in zip(chunks, self._leaves, strict=True):
                size += max(chunk.unpacked_bytes, chunk.values * max(leaf.length or 0, _BYTES_PER_VALUE))
                if chunk.values < rows:
                    raise ValueError(f"the column {leaf.path!r} has fewer values than there are rows")
                if chunk.values > max(rows, 1) * _limits.MAX_ROW_VALUES:
                    raise self._refusal(rows_before, _limits.TOO_MANY_VALUES, rows)
            if size > self._bytes_left:
                raise self._refusal(rows_before, _limits.EXPANDS_TOO_MUCH, rows)
            self._chunks.append(chunks)
            rows_before += rows

    def rows_per_batch(self, index: int, rows_before: int) -> int:
        """Checks every row of a group, and returns how many of them can be unpacked at once."""
        group = self._metadata.row_group(index)
        if not group.num_rows or not self._leaves:
            return 1
        sizes, unmeasured = np.zeros((2, group.num_rows), np.int64), 0
        for column, leaf in enumerate(self._leaves):
            if leaf.physical_type == "BYTE_ARRAY" or leaf.max_repetition_level:
                measured = self._measure(index, column)
                if measured is None:
                    unmeasured += self._chunks[index][column].unpacked_bytes
                else:
                    sizes += measured
        text_bytes, values = sizes
        for too_much, problem in (
            (text_bytes > _limits.MAX_ROW_CHARACTERS, _limits.ROW_TOO_LONG),
            (values > _limits.MAX_ROW_VALUES, _limits.TOO_MANY_VALUES),
            (np.cumsum(text_bytes) > self._bytes_left, _limits.EXPANDS_TOO_MUCH),
        ):
            if too_much.any():
                raise self._refusal(rows_before + int(too_much.argmax()), problem)
        self._bytes_left -= int(text_bytes.sum())
        largest = int((text_bytes + _BYTES_PER_VALUE * values).max()) + unmeasured
        return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(largest, 1)))

    def _measure(self, group: int, column: int) -> np.ndarray | None:
        # As a dictionary, text that the file stores once is held once, however often it is used.
        reader = pq.ParquetReader()
        reader.open(self._file, metadata=self._metadata, read_dictionary=[column])
        try:
            (values,) = reader.read_row_group(group, column_indices=[column], use_threads=False).columns
        except (pa.ArrowException, OSError):
            return None  # A delta encoding, or over 2 GB. If it is damage, the reading proper will say so.
        return np.concatenate([_sizes(chunk) for chunk in values.chunks], axis=1)

    def _refusal(self, rows_before: int, problem: str, rows: int = 1) -> UserError:
        place = f"row {rows_before + 1}" if rows <= 1 else f"rows {rows_before + 1} to {rows_before + rows}"
        return UserError(f"{self._name}, {place}: {problem}")


def _sizes(array: Any) -> np.ndarray:
    """[2, len(array)]: the bytes of text in each item, and the number of values nested in it."""
    kind, sizes = array.type, np.zeros((2, len(array)), np.int64)
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if pa.types.is_dictionary(kind):
        entries = np.pad(_sizes(array.dictionary), ((0, 0), (0, 1)))
        return entries[:, array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_struct(kind):
        return sum(map(_sizes, array.flatten()), sizes)
    if pa.types.is_map(kind):
        return _sizes(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_nested(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        totals, ends = np.pad(_sizes(array.flatten()).cumsum(axis=1), ((0, 0), (1, 0))), lengths.cumsum()
        sizes = totals[:, ends] - totals[:, ends - lengths]
        sizes[1] += lengths
    elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        sizes[0] = pc.binary_length(array).fill_null(0).to_numpy()
    elif pa.types.is_fixed_size_binary(kind):
        sizes[0] = kind.byte_width
    return sizes
