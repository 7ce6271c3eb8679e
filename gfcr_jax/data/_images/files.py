"""Remembers where a data set's images are, so that none of them stays in memory."""

import base64
import functools
import hashlib
import io
import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from PIL import Image

from gfcr_jax.data._images.marks import MARK
from gfcr_jax.data._images.pictures import as_png, decoded, mark_of
from gfcr_jax.data._media import kind_of_base64
from gfcr_jax.errors import UserError, require

_URL = re.compile(r"[a-z][a-z\d+.-]*://", re.IGNORECASE)
_FORMS = 'a PIL picture, a path, bytes, a data URL, or a dict with "bytes" or "path"'


class ImageReference(str):
    """What a row holds in place of an image: its mark, as text that can also load the picture."""

    open: Callable[[], Image.Image]
    description: str  # for people: its path, or else its size

    @classmethod
    def of(cls, text: str, open: Callable[[], Image.Image], description: str) -> "ImageReference":
        reference = cls(text)
        reference.open, reference.description = open, description
        return reference

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Stored(NamedTuple):
    width: int
    height: int
    source: str | tuple[int, int]  # a path, or the size and the start of a stretch of the temporary file
    row: str
    stamp: int | None  # see `_stamp`


class ImageFiles:
    """Images by their marks. A path stays a path, and anything else goes to one unnamed temporary file."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}
        self._marks: dict[str | bytes, str] = {}  # by path or digest of bytes, so a repeat is not decoded

    def __contains__(self, mark: str) -> bool:
        return mark in self._stored

    def add(self, value: Any, folder: Path, row: str) -> str:
        """Checks an image by decoding it, and returns its mark.

        Args:
            folder: Where a relative path is looked for, before the working directory.
            row: The file and the place in it, for a later error.
        """
        if isinstance(value, ImageReference):
            value = str(value) if value in self else value.open()
        if isinstance(value, str) and MARK.fullmatch(value):
            self.size(value)
            return value
        source = _as_source(value, folder)
        if isinstance(source, Image.Image):
            return self._add(source, row)
        key = source if isinstance(source, str) else hashlib.sha256(source).digest()[:16]
        if key not in self._marks:
            self._marks[key] = self._add(source, row)
        return self._marks[key]

    def size(self, mark: str) -> tuple[int, int]:
        """The width and the height."""
        if mark not in self._stored:
            raise UserError(f"the prompt names an image, {mark}, that its data does not hold. Remove it.")
        return self._stored[mark][:2]

    def reference(self, mark: str) -> ImageReference:
        width, height, source, *_ = self._stored[mark]
        description = source if isinstance(source, str) else f"<{width} x {height} pixels>"
        return ImageReference.of(mark, functools.partial(self.open, mark), description)

    def open(self, mark: str) -> Image.Image:
        """The picture, as it was when it was added. Any thread may call this."""
        *_, source, row, _ = self._stored[mark]
        if not isinstance(source, str):
            return _read(os.pread(self._spill.fileno(), *source))
        try:
            picture = _read(source)
        except UserError:
            picture = None
        if picture is None or mark_of(picture) != mark:
            raise UserError(
                f"{row}: the image {source} has gone or changed since the data was loaded. Put it back."
            )
        return picture

    def check(self, mark: str) -> None:
        """Raises what `open` would, but decodes only a file that looks different."""
        if _stamp(self._stored[mark].source) != self._stored[mark].stamp:
            self.open(mark)

    def _add(self, source: str | bytes | Image.Image, row: str) -> str:
        with warnings.catch_warnings(action="ignore"):  # about sizes that are refused, and damaged metadata
            picture = _read(source)
        if (mark := mark_of(picture)) not in self._stored:
            content = as_png(picture) if isinstance(source, Image.Image) else source
            place = content if isinstance(content, str) else self._write(content)
            self._stored[mark] = _Stored(*picture.size, place, row, _stamp(place))
        return mark

    def _write(self, content: bytes) -> tuple[int, int]:
        try:
            start = self._spill.tell()
            self._spill.write(content)
            self._spill.flush()
        except OSError as error:
            raise UserError(
                f"the image cannot be kept in {tempfile.gettempdir()} ({error.strerror}). Set TMPDIR to a "
                "folder with room for all of the data's images."
            ) from None
        return len(content), start

    @functools.cached_property
    def _spill(self) -> BinaryIO:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _stamp(source: str | tuple[int, int]) -> int | None:
    """A hash of a file's size and time of change, or None if there is no such file."""
    try:
        status = Path(source).stat() if isinstance(source, str) else None
    except OSError:
        return None
    return None if status is None else hash((status.st_size, status.st_ctime_ns))


def _read(source: str | bytes | Image.Image) -> Image.Image:
    if not isinstance(source, str):
        return decoded(io.BytesIO(source) if isinstance(source, bytes) else source, "the image")
    try:
        with Path(source).open("rb") as file:
            return decoded(file, f"the image {source}")
    except OSError as error:
        raise UserError(f"the image {source} cannot be read ({error.strerror}).") from None


def own_size_keys(image: Mapping[str, Any]) -> list[str]:
    """Qwen's own tools resize an image by these keys, and answers in pixels depend on that."""
    keys = ("resized_height", "resized_width", "min_pixels", "max_pixels")
    return [key for key in keys if image.get(key) is not None]


def _as_source(value: Any, folder: Path) -> str | bytes | Image.Image:
    """An absolute path, a file's bytes, or a picture."""
    if isinstance(value, Mapping):
        require(
            not (keys := own_size_keys(value)),
            f"an image sets its own {' and '.join(keys)}, which is not supported. Resize the image, or set "
            "data.image_options, instead.",
        )
        held = filter(None, map(value.get, ("bytes", "image", "path", "url", "image_url", "base64")))
        return _as_source(next(held, b""), folder)
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    require(
        isinstance(value, str | os.PathLike), f"an image is given as {type(value).__name__}. Give {_FORMS}."
    )
    text = os.fspath(value).strip().removeprefix("file://")
    if text.startswith("data:") or kind_of_base64(text):
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except ValueError as error:
            raise UserError(f"the image's base64 is damaged or cut short ({error}). Replace it.") from None
    require(
        not _URL.match(text),
        f"the image {text:.200} is a URL, and none is ever fetched. Download it, and give its path.",
    )
    if path := image_path(text, folder):
        return path
    where = "" if Path(text).is_absolute() else f" in {folder.absolute()}"
    raise UserError(f"there is no image file {text!r:.200}{where}. Correct the path, or remove the row.")


def image_path(text: str, folder: Path) -> str | None:
    """The regular file that the text names, if there is one. Reading a pipe or a device might never end."""
    name = os.path.expanduser(text)  # noqa: PTH111 (Path raises for an unknown user, or too long a name)
    paths = (folder / name, Path(name))
    return next((str(path.absolute()) for path in paths if os.path.isfile(path)), None)  # noqa: PTH113
