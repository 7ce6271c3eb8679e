"""Finds the text encoding of a file, or refuses to guess."""

import codecs
import io
import logging
import re
from typing import BinaryIO

from gfcr_jax.errors import UserError

_log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_CODE_PAGES = ["cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950"]
# What other code pages look like when read as Windows-1252, and Western text does not.
_NOT_WESTERN = re.compile(
    r"[À-ÖØ-öø-ÿ]{4}"  # a whole word in another alphabet
    r"|[¡-ÿ]{6}"
    r"|[a-z][À-ÖØ-ÞŠŒŽŸ]"  # a capital inside a word
    r"|[A-Za-z][\u201aƒ„†‡\u02c6‰\u2039\u203a\u02dc¡¢£¤¥¦§¨©¬¯\xb8¹¼¾¿][a-z]"  # a symbol inside a word
    r"|[A-Za-z]{2}³[a-z]"
)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")


def open_text(file: BinaryIO, name: str) -> io.TextIOWrapper:
    """Wraps a seekable file as text, with every style of line end read as a newline."""
    encoding = _find_encoding(file, name)
    file.seek(0)
    return io.TextIOWrapper(file, encoding=encoding)


def _find_encoding(file: BinaryIO, name: str) -> str:
    file.seek(0)
    start = file.read(4096)
    declared = _declared_encoding(start)
    if declared is None and b"\0" in start:
        line = start[: start.index(b"\0")].count(b"\n") + 1
        raise UserError(
            f"{name}, line {line}: there is a NUL byte, so the file is binary or damaged. "
            "Remove the byte, or save the data as JSONL, JSON, CSV or Parquet."
        )
    bad_line = _first_undecodable_line(file, declared or "utf-8")
    if bad_line is None:
        return declared or "utf-8"
    guess = None if declared else _guess_code_page(file)
    if guess is None or _first_undecodable_line(file, guess) is not None:
        expected = (declared or "utf-8").removesuffix("-sig").upper()
        raise UserError(
            f"{name}, line {bad_line}: the text is not valid {expected}, and its encoding cannot be told "
            'for sure. Save the whole file as UTF-8 (in Excel, "CSV UTF-8").'
        )
    _log.warning("%s is not UTF-8; reading it as %s. If letters look wrong, save it as UTF-8.", name, guess)
    return guess


def _declared_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # Headers and JSON punctuation are ASCII, so UTF-16 without a mark shows as alternating zero bytes.
    if re.match(rb"([^\0]\0){4}", start):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){4}", start):
        return "utf-16-be"
    return None


def _first_undecodable_line(file: BinaryIO, encoding: str) -> int | None:
    """Checks the whole file, since the first accented letter may be on its last line."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        chunk = file.read(_CHUNK_BYTES)
        try:
            line += decoder.decode(chunk, final=not chunk).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        if not chunk:
            return None


def _guess_code_page(file: BinaryIO) -> str | None:
    sample = _lines_beyond_ascii(file)
    if _is_damaged_utf8(sample):
        return None
    # Statistical detectors need more than the few accents of Western text, so that case is a rule.
    western = sample.decode("cp1252", errors="replace")
    if "\ufffd" not in western and not _NOT_WESTERN.search(western):
        return "cp1252"

    import charset_normalizer

    matches = list(charset_normalizer.from_bytes(sample, cp_isolation=["cp1252", *_OTHER_CODE_PAGES]))
    if not matches or matches[0].encoding == "cp1252":
        return None
    best, *others = matches
    has_rival = any(other.chaos <= best.chaos and other.coherence >= best.coherence for other in others)
    return best.encoding if best.coherence > 0 and not has_rival else None


def _lines_beyond_ascii(file: BinaryIO) -> bytes:
    file.seek(0)
    sample = bytearray()
    while len(sample) < _CHUNK_BYTES and (line := file.readline(_CHUNK_BYTES)):
        if not line.isascii():
            sample += line
    return bytes(sample)


def _is_damaged_utf8(sample: bytes) -> bool:
    """Whether this is UTF-8 with stray bytes, which any code page would turn into nonsense."""
    text = sample.decode("utf-8", errors="replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", errors="ignore")) - invalid
    return valid >= invalid or any(
        _UTF8_SEQUENCE.search(line) and "\ufffd" not in line.decode("utf-8", errors="replace")
        for line in sample.splitlines()
    )
