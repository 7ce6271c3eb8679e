"""Turns a file's bytes into text."""

import codecs
import io
import logging
from typing import BinaryIO

from gfcr_jax.errors import UserError

_log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
# What editors and spreadsheets save. With more to choose from, chardet misreads short files more often.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]
_FIX = 'Name its encoding with data.encoding or --encoding, or save it as UTF-8 (in Excel, "CSV UTF-8").'


def check_encoding_name(encoding: str | None) -> None:
    """Raises UserError unless `encoding` is None or the name of a text encoding."""
    try:
        if encoding is not None:
            "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"data.encoding or --encoding is {encoding!r:.80}, which is not a text encoding. Give a name "
            "such as utf-8, utf-16, cp1252 or gbk, or leave it unset to have it detected."
        ) from None


def open_text(file: BinaryIO, name: str, encoding: str | None) -> io.TextIOWrapper:
    """Wraps a seekable file as text, with every style of line end read as a newline."""
    encoding = encoding or _detect(file, name)
    # The whole file is decoded once, so that a bad byte is reported with its line before any row is used.
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while chunk := file.read(_CHUNK_BYTES):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise UserError(f"{name}, line {line}: the text is not valid {encoding}. {_FIX}") from None
    file.seek(0)
    return io.TextIOWrapper(file, encoding=encoding)


def _detect(file: BinaryIO, name: str) -> str:
    import chardet

    # chardet judges by the start of its input, and a file's first accented letter may be on its last line.
    # So it gets the lines that are not plain ASCII. In UTF-16 every line has a zero byte.
    sample = bytearray()
    file.seek(0)
    while len(sample) < _CHUNK_BYTES and (line := file.readline(_CHUNK_BYTES)):
        if not line.isascii() or b"\0" in line:
            sample += line
    encoding = chardet.detect(sample, include_encodings=_UNICODE + _WINDOWS, compat_names=False)["encoding"]
    if encoding is None:
        raise UserError(f"{name}: the file has NUL or control bytes, so it is binary or damaged. {_FIX}")
    if encoding not in _UNICODE:
        _log.warning("%s is not UTF-8; reading it as %s. Do letters look wrong? %s", name, encoding, _FIX)
    return encoding
