"""The checksums of a checkpoint's files.

A file on a disk is read, and gets `SIZE:CRC32`. A bucket keeps a CRC32C of each object, so there nothing is
downloaded, and a file gets `SIZE:crc32c:CRC32C`. Either kind still holds once a run is copied elsewhere.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c
from etils import epath

from gfcr_jax.storage import details_under

_BYTES_AT_ONCE = 2**24
_CRC32C = "crc32c:"


def checksums(folder: epath.Path, names: Iterable[str]) -> dict[str, str]:
    details = details_under(folder)
    return {name: _listed(details[name]) or _computed(folder / name, kind="") for name in names}


def first_fault(folder: epath.Path, recorded: Mapping[str, str]) -> str | None:
    """Says which file is missing or differs from its recorded checksum, if any."""
    details = details_under(folder)
    for name, checksum in recorded.items():
        if name not in details:
            return f"{name} is missing"
        kind = _CRC32C if _CRC32C in checksum else ""
        if checksum != ((kind and _listed(details[name])) or _computed(folder / name, kind)):
            return f"{name} does not match its checksum"
    return None


def _listed(details: Mapping[str, Any]) -> str | None:
    crc = details.get("crc32c")
    return f"{details['size']}:{_CRC32C}{base64.b64decode(crc).hex()}" if crc else None


def _computed(path: epath.Path, kind: str) -> str:
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_BYTES_AT_ONCE):
            size += len(piece)
            crc = google_crc32c.extend(crc, piece) if kind == _CRC32C else zlib.crc32(piece, crc)
    return f"{size}:{kind}{crc:08x}"
