"""A checkpoint's `manifest.json`: what it holds, and a checksum of each file and of the manifest itself."""

import dataclasses
import json
import zlib
from typing import Any, Self

from etils import epath

from gfcr_jax.errors import require
from gfcr_jax.storage import write_whole

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

Shapes = dict[str, list[Any]]
"""`[dtype, shape]` for each array's dotted path."""


class Damaged(Exception):
    """The message says which file, and how."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    step: int
    layout: dict[str, Shapes]
    """The arrays of each item, such as `params`."""
    notes: dict[str, Any]
    """The host's part of the state. Its `metrics` are those logged for the step, and rank the checkpoint."""
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = dataclasses.field(default_factory=lambda: FORMAT_VERSION)
    """That of its arrays, even once a later release has amended its notes."""

    def write(self, checkpoint: epath.Path) -> None:
        contents = dataclasses.asdict(self)
        write_whole(checkpoint / MANIFEST, json.dumps(contents | {"crc32": _crc32(contents)}) + "\n")

    @classmethod
    def read(cls, checkpoint: epath.Path) -> Self:
        try:
            contents = json.loads((checkpoint / MANIFEST).read_bytes())
            # Checked before the version, so that a damaged version number is reported as damage.
            if contents.pop("crc32") != _crc32(contents):
                raise Damaged(f"{MANIFEST} does not match its checksum")
            version = contents["format_version"]
        except (FileNotFoundError, NotADirectoryError):
            raise Damaged(f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Damaged(f"{MANIFEST} cannot be parsed") from None
        require_readable(version, checkpoint)
        return cls(**contents)


def require_readable(version: object, path: epath.Path) -> None:
    require(
        version in range(1, FORMAT_VERSION + 1),
        f"{path} has format version {version}, and this gfcr_jax reads versions 1 to {FORMAT_VERSION}. "
        "Upgrade to open it.",
    )


def _crc32(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())
