"""Reads Parquet, and measures it before making rows of it: a few bytes can stand for gigabytes."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gfcr_jax.data import _limits
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError, require

_BATCH_BYTES = 2**27  # of pages, decoded at once
_SLICE_BYTES = 2**25  # of rows, turned into Python objects at once
_SLICE_ROWS = 1024
_BYTES_PER_VALUE = 8
_LARGEST_DICTIONARY = 2**30  # Arrow's own limit is 2 GiB
_MANY_FILES_BYTES = 2**24  # on disk
_STREAMING: dict[str, Any] = {"buffer_size": 2**20, "pre_buffer": False}  # or a column is read whole


def read_parquet(file: BinaryIO, name: str, bytes_on_disk: int) -> Iterator[Record]:
    """Yields the rows, with each column's own type."""
    number, bytes_left = 0, _limits.allowed_expansion(bytes_on_disk)
    try:
        parquet = pq.ParquetFile(file, **_STREAMING)
        _check_footer(parquet, name, bytes_left)
        for batch in _batches(file, parquet.metadata):
            text_bytes, values = sum(map(_sizes, batch.columns), np.zeros((2, len(batch)), np.int64))
            for too_much, problem in (
                (text_bytes > _limits.MAX_ROW_CHARACTERS, _limits.ROW_TOO_LONG),
                (values > _limits.MAX_ROW_VALUES, _limits.TOO_MANY_VALUES),
                (text_bytes.cumsum() > bytes_left, _limits.EXPANDS_TOO_MUCH),
            ):
                require(not too_much.any(), f"{name}, row {number + 1 + too_much.argmax()}: {problem}")
            bytes_left -= int(text_bytes.sum())
            largest_row = (text_bytes + _BYTES_PER_VALUE * values).max(initial=1)
            slice_rows = np.clip(_SLICE_BYTES // largest_row, 1, _SLICE_ROWS)
            for start in range(0, len(batch), slice_rows):
                for row in _with_short_floats(batch.slice(start, slice_rows)).to_pylist():
                    number += 1
                    yield Record(f"row {number}", row)
    except UserError:
        raise
    except Exception as error:  # also ValueError, OverflowError and others, from a value such as a date
        raise UserError(
            f"{name}, row {number + 1}: the Parquet file is damaged or cut short ({error}). Copy it again."
        ) from None


def _check_footer(parquet: Any, name: str, allowed_bytes: int) -> None:
    """Bounds the pages and the number of values, which is all that `_batches` decodes."""
    footer = parquet.metadata
    require(footer.num_columns <= _limits.MAX_COLUMNS, f"{name}: {_limits.TOO_MANY_COLUMNS}")
    too_large = f"{name}: {_limits.EXPANDS_TOO_MUCH}"
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    require(sum(group.total_byte_size for group in groups) <= allowed_bytes, too_large)
    require(footer.num_rows * footer.num_columns * _BYTES_PER_VALUE <= allowed_bytes, too_large)
    # pyarrow aborts the process if `group.column` meets a damaged entry. This scan raises for one instead.
    parquet.scan_contents(batch_size=256)
    widths = [max(leaf.length or 0, _BYTES_PER_VALUE) for leaf in footer.schema]
    decoded = (group.column(i).num_values * width for group in groups for i, width in enumerate(widths))
    require(sum(decoded) <= allowed_bytes, too_large)


def _batches(file: BinaryIO, footer: Any) -> Iterator[Any]:
    """Yields record batches whose text stays in dictionaries, so that a repeated string is held once."""
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        files = {
            i for i in range(group.num_columns) if _holds_files(footer.schema.column(i), group.column(i))
        }
        dictionaries = [
            i for i in range(group.num_columns) if i not in files and _fits_a_dictionary(group.column(i))
        ]
        parquet = pq.ParquetFile(file, metadata=footer, read_dictionary=dictionaries, **_STREAMING)
        batch_bytes = _MANY_FILES_BYTES if files else _BATCH_BYTES
        rows = group.num_rows * batch_bytes // max(group.total_byte_size, batch_bytes)
        yield from parquet.iter_batches(max(rows, 1), row_groups=[index], use_threads=False)


def _holds_files(leaf: Any, chunk: Any) -> bool:
    """Images, say. A dictionary of them would grow with each batch, until it held them all."""
    is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
    return is_binary and chunk.total_compressed_size > _MANY_FILES_BYTES


def _fits_a_dictionary(chunk: Any) -> bool:
    """pyarrow cannot read delta-encoded text as a dictionary."""
    has_deltas = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    return not has_deltas and chunk.total_uncompressed_size <= _LARGEST_DICTIONARY


def _with_short_floats(batch: Any) -> Any:
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():  # by way of text, or 0.1 would become 0.10000000149
            widened = batch.column(index).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, field.name, widened)
    return batch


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
