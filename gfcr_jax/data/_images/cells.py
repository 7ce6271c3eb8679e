"""Finds the images in a row's columns and messages, and leaves marks in their place."""

import io
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gfcr_jax.data._images.files import ImageFiles, ImageReference, image_path, own_size_keys
from gfcr_jax.data._images.marks import (
    BLANK,
    MARK,
    as_parts,
    count_blanks,
    edited,
    marks_in,
    with_images,
    without_marks,
)
from gfcr_jax.data._media import (
    AN_IMAGE,
    ends_like_an_image,
    kind_named,
    kind_of_object,
    media_in_cell,
    refuse_media,
)
from gfcr_jax.data._rows.columns import CONVERSATION_NAMES, fold
from gfcr_jax.data._values import Prompt, as_prompt, is_chat_as_text, is_missing, parse_nested, to_plain
from gfcr_jax.errors import UserError, require

_IMAGE_KEYS = ("image", "path", "url", "image_url", "bytes", "base64")  # of a message's part
_PLACED = "<image:placed>"  # stands for a part's own image while a template's text is edited


def with_references(row: dict[str, Any], files: ImageFiles) -> dict[str, Any]:
    """A row that was stored, with references for the marks in its image column."""

    def restored(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(restored, cell))
        return files.reference(cell) if isinstance(cell, str) and cell in files else cell

    return row | {name: restored(cell) for name, cell in row.items() if is_image_column(name)}


def marks_in_columns(row: Mapping[str, Any]) -> list[str]:
    cells = (item for name, cell in row.items() if is_image_column(name) for item in listed_images(cell))
    return [item for item in cells if isinstance(item, str) and MARK.fullmatch(item)]


def is_image_column(name: Any) -> bool:
    return isinstance(name, str) and fold(name) in ("image", "images")


class ImageCells:
    """Reads the images of one source's rows into `files`.

    Args:
        folder: What the source's paths are relative to.
    """

    def __init__(self, files: ImageFiles, folder: Path):
        self._files, self._folder = files, folder
        self._has_met_images = False
        self._columns_of_images: set[str] = set()
        self._first_caption: dict[str, str] = {}  # by column: the row, and its cell

    def read(
        self, columns: dict[str, Any], row: str
    ) -> tuple[dict[str, Any], Callable[[Prompt], Prompt] | None]:
        """Returns the columns with no image left in them, and what puts the image column's in a prompt."""
        read, others = dict(columns), dict(columns)
        marks: list[str] = []
        in_parts: list[str] = []

        def mark_of_part(image: Any) -> str:
            in_parts.append(self._files.add(image, self._folder, row))
            return in_parts[-1]

        has_image_parts = False
        for name, value in columns.items():
            if is_image_column(name) and self._must_be_images(name, value, row):
                found = [self._files.add(each, self._folder, row) for each in listed_images(value)]
                require(marks in ([], found), "the columns `image` and `images` differ. Remove one of them.")
                marks, references = found, list(map(self._files.reference, found))
                read[name] = references if _is_list_of_images(name, value) else references[0]
                del others[name]
            elif (chat := with_parts_as_text(value, mark_of_part)) is not value:
                read[name] = others[name] = chat
                has_image_parts = True
        has_images = bool(marks) or has_image_parts
        self._refuse_other_media(others, {*marks, *in_parts}, row)
        # In data that has no images, "<image>" is only text.
        self._has_met_images = self._has_met_images or has_images
        if not self._has_met_images and not any(
            is_image_column(n) and not listed_images(read[n]) for n in read
        ):
            return read, None
        for name, value in read.items():  # a solution's prompt may come from here
            if has_images and fold(name) in CONVERSATION_NAMES and _as_chat(value):
                read[name] = with_images(as_prompt(value), marks)
        return read, lambda prompt: with_images(prompt, marks)

    def templated(self, made: Any, original: Prompt, row: str) -> Prompt:
        """What a template made of a prompt. If it placed none of the images, they come first."""
        marks, placed = marks_in(original), list[str]()

        def place(image: Any) -> str:
            placed.append(self._files.add(image, self._folder, row))
            return _PLACED

        marked = with_parts_as_text(made, place)
        prompt = as_prompt(marked)
        has_blanks = count_blanks(prompt) and (marks or marked is not made)
        if has_blanks or set(placed) & set(marks):  # the row's text would show them a second time
            prompt = edited(prompt, lambda text: without_marks(text, ""))
        if has_blanks:
            prompt = with_images(prompt, marks)
        if placed:
            remaining = iter(placed)
            prompt = edited(prompt, lambda text: re.sub(_PLACED, lambda _: next(remaining), text))
        return with_images(prompt, marks) if marks and not marks_in(prompt) else prompt

    def unread(self, columns: dict[str, Any], row: str) -> dict[str, Any]:
        """For a row that is only scored: its images are not even checked until someone opens them."""

        def reference(image: Any, number: int) -> ImageReference:
            name = f"{row}, image {number}"

            def open() -> Any:
                try:
                    return self._files.open(self._files.add(image, self._folder, row))
                except UserError as error:
                    raise UserError(f"{row}: {error}") from None

            return ImageReference.of(name, open, name)

        read = dict(columns)
        for name, value in columns.items():
            if is_image_column(name) and self._holds_images(name, value):
                references = list(map(reference, listed_images(value), itertools.count(1)))
                read[name] = references if _is_list_of_images(name, value) else references[0]
        return read

    def _must_be_images(self, name: str, value: Any, row: str) -> bool:
        """All of a column's filled cells are images, or none is. So no lost file passes for a caption."""
        if not listed_images(value):
            return False
        if name not in self._columns_of_images and not self._holds_images(name, value):
            self._first_caption.setdefault(name, f"{row} has {value!r:.200}")
            return False
        require(
            name not in self._first_caption,
            f"the column {name!r} holds an image here, but {self._first_caption.get(name)}, which is no "
            "image or file. Correct that cell, or empty it.",
        )
        self._columns_of_images.add(name)
        return True

    def _holds_images(self, name: str, value: Any) -> bool:
        """A column of this name may also hold a caption, or the name of a container."""

        def is_image(item: Any) -> Any:
            if isinstance(item, str):
                return MARK.fullmatch(item) or ends_like_an_image(item) or image_path(item, self._folder)
            return isinstance(item, bytes | io.BytesIO) or (isinstance(item, Mapping) and "bytes" in item)

        return media_in_cell(name, value) == AN_IMAGE or any(map(is_image, listed_images(value)))

    def _refuse_other_media(self, columns: dict[str, Any], marks: set[str], row: str) -> None:
        for name, value in columns.items():
            kind = media_in_cell(name, value)
            if kind != AN_IMAGE:
                refuse_media(name, kind)
                continue
            # Beside the image itself, its file's name or its URL is a note. `image_2` is another image.
            is_note = marks and not re.search(r"\d$", name) and not media_in_cell("note", value, depth=1)
            paths = (image_path(each, self._folder) for each in listed_images(value) if isinstance(each, str))
            require(
                is_note and all(self._files.add(path, self._folder, row) in marks for path in paths if path),
                f"the column {name!r:.80} holds an image, which the model would not get. Put a row's images "
                "in a column `image` or `images`, or remove this one.",
            )


def _is_list_of_images(name: str, value: Any) -> bool:
    return fold(name) == "images" or isinstance(_parsed(value), list | tuple)


def listed_images(value: Any) -> list[Any]:
    """The filled items of an image column's cell."""
    value = _parsed(value)
    items = value if isinstance(value, list | tuple) else [value]
    return [
        item
        for item in items
        if not all(map(is_missing, item.values() if isinstance(item, Mapping) else [item]))
    ]


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and (nested := parse_nested(value)) is not None:
        return nested
    return to_plain(value)


def _as_chat(value: Any) -> list[Any] | None:
    value = parse_nested(value) if isinstance(value, str) and is_chat_as_text(value) else to_plain(value)
    is_chat = isinstance(value, list | tuple) and all(
        isinstance(each, Mapping) and ("role" in each or "from" in each) for each in value
    )
    return list(value) if is_chat else None


def with_parts_as_text(value: Any, name: Callable[[Any], str]) -> Any:
    """Messages in which each image part is the text `name(image)`, or a blank. Any other value, itself."""
    if isinstance(value, str) and "image" not in value:
        return value
    chat, has_images = _as_chat(value) or [], False
    for at, message in enumerate(chat):
        parts = to_plain(message.get("content"))
        if isinstance(parts, list | tuple) and any(map(_is_image_part, parts)):
            written = [_as_text_part(part, name) if _is_image_part(part) else part for part in parts]
            chat[at], has_images = {**message, "content": written}, True
    return chat if has_images else value


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return kind_of_object(part) == AN_IMAGE
    return kind_named(str(part.get("type") or "image" * (part.get("image") is not None))) == AN_IMAGE


def _as_text_part(part: Any, name: Callable[[Any], str]) -> dict[str, str]:
    # Arrow gives every part every key, so empty ones are ignored.
    held = listed_images([part.get(key) for key in _IMAGE_KEYS]) if isinstance(part, Mapping) else [part]
    if isinstance(part, Mapping) and own_size_keys(part):
        held = [part]  # which is refused if the image is ever read
    return {"type": "text", "text": name(held[0]) if held else BLANK}


def with_image_parts(row: dict[str, Any], files: ImageFiles) -> dict[str, Any]:
    """The row with its marks as parts of messages, which hold their images and so need no `files`."""

    def content(text: str) -> Any:
        if not any(mark in files for mark in marks_in(text)):
            return text
        return as_parts(text, lambda mark: {"type": "image", "image": files.reference(mark)})

    prompt = row["prompt"]
    if not prompt or not any(mark in files for mark in marks_in(prompt)):
        return row
    chats = {
        name: as_prompt(value)
        for name, value in row.items()
        if fold(name) in CONVERSATION_NAMES and _as_chat(value)
    }
    chats["prompt"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return row | {name: edited(chat, content) for name, chat in chats.items()}
