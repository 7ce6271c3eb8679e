"""Reads what a Parquet file's pages say of their own size, without unpacking them.

pyarrow does not show page headers, which are what it allocates by. It does show the footer's totals, but
aborts the process if asked for those of a damaged file. Both are in Thrift's compact protocol, and the
field numbers here are those of parquet.thrift.
"""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Chunk(NamedTuple):
    """One column of one row group."""

    unpacked_bytes: int
    values: int


def read_chunks(file: BinaryIO) -> Iterator[list[Chunk]]:
    """Yields each row group's columns. Damage raises ValueError, LookupError or TypeError."""
    footer_end = file.seek(0, os.SEEK_END) - 8
    file.seek(footer_end)
    file.seek(footer_end - int.from_bytes(file.read(4), "little"))
    for group in _struct(file)[4]:
        yield [_chunk(file, column[3]) for column in group[1]]


def _chunk(file: BinaryIO, column: dict[int, Any]) -> Chunk:
    first_data_page, dictionary_page, packed_bytes, promised = column[9], column.get(11), column[7], column[5]
    start = position = min(dictionary_page or first_data_page, first_data_page)
    unpacked_bytes = values = 0
    while values < promised and position < start + packed_bytes:
        file.seek(position)
        page = _struct(file)
        unpacked, packed, count = page[2], page[3], (page.get(5) or page.get(8) or {1: 0})[1]
        if min(unpacked, packed, count) < 0:
            raise ValueError("a page has a negative size")
        unpacked_bytes, values, position = unpacked_bytes + unpacked, values + count, file.tell() + packed
    return Chunk(unpacked_bytes, values)


def _struct(file: BinaryIO) -> dict[int, Any]:
    fields, number = {}, 0
    while header := _byte(file):
        step, kind = divmod(header, 16)
        number = number + step if step else _value(file, _I16)
        fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else _value(file, kind)
    return fields


def _value(file: BinaryIO, kind: int) -> Any:
    """Returns whole numbers, lists and structs, and passes over the rest."""
    if kind in (_I16, _I32, _I64):
        zigzag = _varint(file)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == _STRUCT:
        return _struct(file)
    if kind in (_LIST, _SET):
        count, item_kind = divmod(_byte(file), 16)
        return [_value(file, item_kind) for _ in range(_varint(file) if count == 15 else count)]
    if kind in (_TRUE, _FALSE, _BYTE):
        return _byte(file)
    if kind == _DOUBLE:
        return [_byte(file) for _ in range(8)]
    if kind == _BINARY:
        file.seek(_varint(file), os.SEEK_CUR)
        return None
    raise ValueError(f"a header has a field of type {kind}")


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _byte(file)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a header has an endless number")


def _byte(file: BinaryIO) -> int:
    if not (byte := file.read(1)):
        raise ValueError("the file ends inside a header")
    return byte[0]
