"""Opens a data file and picks its reader by what it holds, since file names are often wrong."""

import contextlib
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import BinaryIO, TextIO, cast

from gfcr_jax.data._limits import EXPANDS_TOO_MUCH, allowed_expansion
from gfcr_jax.data._readers.encoding import open_text
from gfcr_jax.data._readers.json_rows import read_json
from gfcr_jax.data._readers.record import Record
from gfcr_jax.data._readers.table import read_table
from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import bucket_of, locate

_CHUNK_BYTES = 2**20
_STARTS_AS_JSON = re.compile(r'\ufeff*\s*(\{\s*"|\[\s*[{\["])')
_PICKLE = "a Python pickle, which could run code if it were read. Save the data as JSONL or Parquet"
_UNREADABLE_STARTS = {
    **{bytes([0x80, protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "a web page, not the data. Download the raw file",
    b"<!DOCTYPE html": "a web page, not the data. Download the raw file",
}


def read_file(name: str, is_known_column: Callable[[str], bool], encoding: str | None) -> Iterator[Record]:
    """Yields the rows of a JSON, JSONL, CSV, TSV or Parquet file, gzipped or not, on disk or in a bucket."""
    try:
        with _open_seekable(name) as (file, bytes_on_disk):
            start = file.read(64)
            for signature, problem in _UNREADABLE_STARTS.items():
                require(not start.startswith(signature), f"{name}: this is {problem}.")
            if start.startswith(b"PAR1"):
                from gfcr_jax.data._readers.parquet import read_parquet  # pyarrow is slow to import

                yield from read_parquet(file, name, bytes_on_disk)
                return
            with open_text(file, name, encoding) as text:
                yield from _read_text(text, name, is_known_column)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{name}: the gzip data is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"{name}: cannot read the file ({error.strerror or error}).") from None


@contextlib.contextmanager
def _open_seekable(name: str) -> Iterator[tuple[BinaryIO, int]]:
    """Gives the decompressed file, and its size as it is stored."""
    with contextlib.ExitStack() as stack:
        # Reading takes several passes, so a pipe or a bucket's file is first copied to a temporary one.
        file: BinaryIO
        if name.startswith("gs://"):
            file = stack.enter_context(tempfile.TemporaryFile())
            _download(name, file)
        else:  # fsspec cannot open a pipe
            file = stack.enter_context(open(name, "rb"))  # noqa: PTH123
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        bytes_on_disk = file.seek(0, os.SEEK_END)
        file.seek(0)
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        if is_gzip:
            packed, file = file, cast(BinaryIO, stack.enter_context(gzip.open(file)))
            _check_expansion(packed, file, name)
        yield file, bytes_on_disk


def _download(name: str, target: BinaryIO) -> None:
    path = locate(name)
    try:
        # A file system's own `open` takes the name literally. `fsspec.open` would expand *, ? and ::.
        with bucket_of(path).open(name, "rb") as remote:
            shutil.copyfileobj(remote, target, _CHUNK_BYTES)
    except Exception as error:  # gcsfs raises many types, for the network, the credentials and the name
        raise UserError(
            f"{name}: cannot read the file ({type(error).__name__}: {error}). Check that it is one file, "
            "and that this machine's Google Cloud account may read it."
        ) from None


def _check_expansion(packed: BinaryIO, unpacked: BinaryIO, name: str) -> None:
    """Measures the file by decompressing it, since the size that gzip records wraps at 4 GiB."""
    line = 1
    while chunk := unpacked.read(_CHUNK_BYTES):
        line += chunk.count(b"\n")
        if unpacked.tell() > allowed_expansion(packed.tell()):
            raise UserError(f"{name}, line {line}: {EXPANDS_TOO_MUCH}")
    unpacked.seek(0)


def _read_text(text: TextIO, name: str, is_known_column: Callable[[str], bool]) -> Iterator[Record]:
    start = text.read(4096)
    text.seek(0)
    if "\0" in start:
        line = start.partition("\0")[0].count("\n") + 1
        raise UserError(
            f"{name}, line {line}: there is a NUL byte, so the file is binary or damaged, or data.encoding "
            "is wrong. Remove the byte, or save the data as JSONL, JSON, CSV or Parquet."
        )
    is_named_json = PurePath(name.lower().removesuffix(".gz")).suffix in (".json", ".jsonl", ".ndjson")
    if is_named_json or _STARTS_AS_JSON.match(start):
        return read_json(text, name)
    return read_table(text, name, is_known_column)
