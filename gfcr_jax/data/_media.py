"""Finds images, audio and video in a row, so that a model never goes without them unnoticed."""

import base64
import functools
import re
from collections.abc import Mapping
from typing import Any

from gfcr_jax.errors import UserError

AN_IMAGE = "an image"
_KINDS = {
    "an image": "image|img|picture|photo|figure|diagram|screenshot|pixel_value",
    "audio": "audio|speech|sound|wav|waveform",
    "a video": "video",
}
_NAMES = {
    kind: re.compile(rf"(.*[_.])?({words})(path|file|name|url)?s?(_.*|\d+)?")
    for kind, words in _KINDS.items()
}
_SUFFIXES = {
    "an image": "png|jpe?g|gif|webp|bmp|tiff?|jfif|p[pgb]m|svg|heic|avif",
    "audio": "wav|mp3|flac|ogg|opus|m4a|aac",
    "a video": "mp4|avi|mov|mkv|webm|mpe?g",
}
_FILES = {kind: re.compile(rf"\S\.({ends})([?#]\S*)?\Z", re.IGNORECASE) for kind, ends in _SUFFIXES.items()}
_SIGNATURES = {
    "an image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS\0|ID3[\2-\4]", re.DOTALL),
    "a video": re.compile(rb"\0...ftyp|RIFF....AVI |\x1aE\xdf\xa3", re.DOTALL),
}
# By name, since these libraries need not be installed.
_CLASSES = {"PIL.Image.Image": "an image", "AudioDecoder": "audio", "VideoDecoder": "a video"}
_REFERENCE = re.compile(r"((https?|file|gs|s3|hf)://\S+|data:(image|audio|video)/.*|<PIL\..*)\Z", re.DOTALL)
_DATA_URL = re.compile(r"data:(image|audio|video)/[\w.+-]+;base64,")
_FILE_COLUMNS = ("file_name", "media", "frames")  # the first as in Hugging Face's image folders
_LONGEST_PATH = 4096
_MOST_SPACES_IN_A_FILE_NAME = 3
_FEWEST_SAMPLES = 64
_ITEMS_LOOKED_AT = 32  # of a list. Its items are alike, and a list of tests can be very long.


def media_in_cell(name: str, value: Any, depth: int = 0) -> str | None:
    """Returns "an image", "audio" or "a video" if a column's value holds one.

    Objects, bytes and data URLs count under any name. Paths, URLs, base64 and arrays count only under a name
    such as `images`, since a task about files may well have "cat.png" for its answer.
    """
    named = kind_named(name)
    if named and _refers_to_media(value, with_numbers=depth == 0):
        return named
    if isinstance(value, str):
        if name and (url := _DATA_URL.match(value)):
            return kind_named(url[1])
        return _kind_of_file(value) if name in _FILE_COLUMNS else None
    if value is None or isinstance(value, int | float):
        return None
    if isinstance(value, bytes | bytearray):
        return _kind_of_bytes(value)
    if isinstance(value, Mapping):
        return _media_in_mapping(value, depth)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        # Names inside a list are ignored: a test of a flood fill has an argument called `image`.
        items = value[:_ITEMS_LOOKED_AT] if getattr(value, "ndim", 1) else ()
        inner = name if name in _FILE_COLUMNS else ""
        return next(filter(None, (media_in_cell(inner, item, depth + 2) for item in items)), None)
    return kind_of_object(value)


def refuse_media(column: str, kind: str | None) -> None:
    """Raises UserError if `media_in_cell` found something in the column."""
    if kind:
        raise UserError(
            f"the column {column!r:.80} holds more than text: {kind}, which the model would not get. "
            f"Leave out such rows, or remove the {kind.split()[-1]} if the text is enough to solve them."
        )


def media_in_message(message: Mapping[str, Any]) -> str | None:
    """The same for a chat message: in a part of its content, or beside it as Ollama's `images` are."""
    content = message.get("content")
    content = content.tolist() if hasattr(content, "tolist") else content  # type: ignore[union-attr]
    parts = content if isinstance(content, list | tuple) else [content]
    for part in parts:
        if not isinstance(part, Mapping):
            kind = kind_of_object(part)
        else:  # Arrow gives every part every key, so empty ones are ignored.
            kind = kind_named(str(part.get("type"))) or _media_beside(part, ("type", "text"))
        if kind:
            return kind
    return _media_beside(message, ("role", "content", "tool_calls"))


def kind_of_object(value: Any) -> str | None:
    """Knows Pillow's images, and the decoders that `datasets` gives for audio and video."""
    bases = type(value).__mro__
    names = [name for base in bases for name in (f"{base.__module__}.{base.__name__}", base.__name__)]
    return next((_CLASSES[name] for name in names if name in _CLASSES), None)


@functools.lru_cache(maxsize=1024)
def kind_named(name: str) -> str | None:
    folded = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name.strip()[:200]).casefold()
    return next((kind for kind, pattern in _NAMES.items() if pattern.fullmatch(folded)), None)


def _media_beside(mapping: Mapping[str, Any], known: tuple[str, ...]) -> str | None:
    found = (media_in_cell(str(key), value) for key, value in mapping.items() if key not in known)
    return next(filter(None, found), None)


def _media_in_mapping(value: Mapping[Any, Any], depth: int) -> str | None:
    if "role" in value and "content" in value:
        return media_in_message(value)
    if value.get("sampling_rate") and value.get("array") is not None:
        return "audio"
    if "bytes" in value and isinstance(value.get("path"), str) and (kind := _kind_of_file(value["path"])):
        return kind  # a feature of `datasets` that is not decoded
    found = (media_in_cell(str(key) if depth == 0 else "", item, depth + 1) for key, item in value.items())
    return next(filter(None, found), None)


def _refers_to_media(value: Any, with_numbers: bool) -> bool:
    """Whether a value under a name such as `image` is more than a caption, a tag, a count or nothing."""
    if isinstance(value, str):
        text = value.strip()
        if text.startswith(("[", "{")):  # a list or a dict in a cell of text
            pieces = re.findall(r"""b?'[^']*'|"[^"]*"|<PIL\.""", text[:_LONGEST_PATH])
            has_bytes = re.search(r"""'bytes': b['"][^'"]""", text[:_LONGEST_PATH])
            return bool(has_bytes) or any(_is_reference(piece.strip("'\"")) for piece in pieces)
        return _is_reference(text)
    if isinstance(value, bytes | bytearray):
        return bool(value)
    if isinstance(value, Mapping):
        is_undecoded = "bytes" in value and "path" in value and bool(value["bytes"] or value["path"])
        return is_undecoded or any(_refers_to_media(item, False) for item in value.values())
    if hasattr(value, "tolist"):
        return _refers_to_media(value.tolist(), with_numbers)
    if isinstance(value, list | tuple):
        inner = (_refers_to_media(item, with_numbers) for item in value[:_ITEMS_LOOKED_AT])
        return (with_numbers and _is_signal(value)) or any(inner)
    return hasattr(value, "__fspath__")


def _is_signal(values: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are pixels or samples, and not a size or a few boxes."""
    first: Any = values
    count, levels = 1, 0
    while isinstance(first, list | tuple) and first:
        count, levels, first = count * len(first), levels + 1, first[0]
    return isinstance(first, int | float) and (count >= _FEWEST_SAMPLES or levels >= 3)


def _is_reference(text: str) -> bool:
    return bool(_REFERENCE.match(text) or _kind_of_file(text) or kind_of_base64(text))


def kind_of_base64(text: str) -> str | None:
    try:
        return _kind_of_bytes(base64.b64decode(text[:16], validate=True))
    except ValueError:
        return None


def ends_like_an_image(text: str) -> bool:
    return bool(_FILES[AN_IMAGE].search(text))


def _kind_of_file(text: str) -> str | None:
    is_sentence = text.count(" ") > _MOST_SPACES_IN_A_FILE_NAME and not re.match(r"\S*[/\\]", text)
    if len(text) > _LONGEST_PATH or "\n" in text or is_sentence:
        return None
    return next((kind for kind, pattern in _FILES.items() if pattern.search(text)), None)


def _kind_of_bytes(content: bytes | bytearray) -> str | None:
    return next((kind for kind, pattern in _SIGNATURES.items() if pattern.match(content)), None)
