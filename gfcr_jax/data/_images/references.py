"""Turns a row's references to images into what its reader wants: pictures, thumbnails or descriptions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from gfcr_jax.data._images.cells import is_image_column
from gfcr_jax.data._images.files import ImageFiles, ImageReference
from gfcr_jax.data._images.pictures import thumbnail_url
from gfcr_jax.errors import UserError

_MOST_THUMBNAILS = 8


class PictureColumn(Sequence[Any]):
    """A column's cells, with PIL pictures for their references. A picture is loaded when it is first read."""

    def __init__(self, cells: Sequence[Any]):
        self._cells = cells
        self._loaded: dict[str, Image.Image] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, index: Any) -> Any:
        return _replaced(self._cells[index], self._picture)

    def _picture(self, reference: ImageReference) -> Image.Image:
        if reference not in self._loaded:
            self._loaded[reference] = reference.open()
        return self._loaded[reference]


def has_references(name: str, cells: Sequence[Any]) -> bool:
    """Whether these cells of the column `name` refer to images."""
    items = (item for cell in cells for item in (cell if isinstance(cell, list) else [cell]))
    return is_image_column(name) and any(isinstance(item, ImageReference) for item in items)


def with_pictures(row: dict[str, Any]) -> dict[str, Any]:
    """The row with PIL pictures in its image column."""
    return row | {
        name: PictureColumn([cell])[0] for name, cell in row.items() if has_references(name, [cell])
    }


def with_descriptions(row: dict[str, Any]) -> dict[str, Any]:
    """The row for printing. An image shows as its path, or as its size if it has none."""
    return _replaced(row, lambda reference: reference.description)


def thumbnails_of(marks: Sequence[str], files: ImageFiles) -> dict[str, str]:
    """A data URL for each of the first few images. One whose file has gone is left out."""
    urls = {}
    for mark in [each for each in dict.fromkeys(marks) if each in files][:_MOST_THUMBNAILS]:
        with contextlib.suppress(UserError):
            urls[mark] = thumbnail_url(files.open(mark))
    return urls


def _replaced(value: Any, replace: Callable[[ImageReference], Any]) -> Any:
    if isinstance(value, ImageReference):
        return replace(value)
    if isinstance(value, dict):
        return {key: _replaced(item, replace) for key, item in value.items()}
    return [_replaced(item, replace) for item in value] if isinstance(value, list) else value
