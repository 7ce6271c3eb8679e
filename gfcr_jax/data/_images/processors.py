"""What each family of models makes of an image: its pieces, the text that stands for it, and its pixels."""

import abc
import difflib
import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from gfcr_jax.data._images.marks import MARK, as_parts, marks_in
from gfcr_jax.data._transformers import from_transformers
from gfcr_jax.errors import UserError, require

_SETTING = "data.image_options"
_SIZES_REMEMBERED = 4096


class ImageLayout(NamedTuple):
    """Of an image of one size."""

    pieces: int
    grid: tuple[int, int]  # each piece's rows and columns of tokens
    text: str  # with the placeholder once for each of those tokens


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_edge(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["longest_edge"] and _is_count(value["longest_edge"])


_Option = tuple[Callable[[Any], bool], str]  # a test of the value, and what passes it
_FLAG: _Option = lambda value: isinstance(value, bool), "True or False"
_COUNT: _Option = _is_count, "a whole number above 0"
_EDGE: _Option = _is_edge, "a dict such as {'longest_edge': 512}"
_FILTER: _Option = lambda value: isinstance(value, int) and 0 <= value <= 5, "one of Pillow's filters, 0 to 5"


class ImageProcessor(abc.ABC):
    """transformers' image processor for one model, on Pillow. It is loaded when an image first needs it.

    Args:
        source: The model's folder or Hub name.
        config: Its config.json.
    """

    placeholder: ClassVar[str]
    _slot: ClassVar[str]  # what the chat template writes for an image
    _class_name: ClassVar[str]
    _options: ClassVar[dict[str, _Option]]
    _needs_parts: ClassVar[bool] = False  # whether the chat template cannot read text as a string

    def __init__(self, source: str, config: dict[str, Any], placeholder_id: int, options: dict[str, Any]):
        self._source, self._config, self._given, self.placeholder_id = source, config, options, placeholder_id
        self.layout = functools.lru_cache(_SIZES_REMEMBERED)(self._layout)
        for key, value in options.items():
            if key not in self._options:
                close = difflib.get_close_matches(str(key), self._options, n=1)
                fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
                raise UserError(
                    f"{_SETTING} sets {key!r}, which is no option for this model's images. {fix} The options "
                    f"are {', '.join(self._options)}."
                )
            is_valid, wanted = self._options[key]
            require(is_valid(value), f"{_SETTING} sets {key!r} to {value!r:.80}. Give {wanted}.")
        if options:
            self.layout(1, 1)  # refuses options that the model cannot work with

    @abc.abstractmethod
    def _layout(self, width: int, height: int) -> ImageLayout: ...

    @abc.abstractmethod
    def pixels(self, picture: Image.Image) -> np.ndarray:
        """[pieces, ...] What the tower reads."""

    @abc.abstractmethod
    def changed_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the options change in transformers' image processor, and in the processor around it."""

    @functools.cached_property
    def settings(self) -> bytes:
        """Everything besides the picture that decides its pixels."""
        return json.dumps(self._backend.to_dict(), sort_keys=True, default=str).encode()

    def render(self, messages: list[dict[str, Any]], template: Callable[[list[dict[str, Any]]], str]) -> str:
        """What the chat template writes for the messages, with each image still as its mark."""
        marks = marks_in(messages)

        def content(text: str) -> Any:
            text = text.replace(self.placeholder, "") if marks else text
            is_list = self._needs_parts or MARK.search(text)
            return as_parts(text, lambda mark: {"type": "image"}) if is_list else text

        text = template([{**message, "content": content(message["content"])} for message in messages])
        if not marks:
            return text
        between = text.split(self._slot)
        if len(between) != len(marks) + 1:
            raise ValueError(f"it writes {len(between) - 1} of their {len(marks)} image(s)")
        return "".join(before + mark for before, mark in zip(between, [*marks, ""], strict=True))

    def expanded(self, text: str, size_of: Callable[[str], tuple[int, int]]) -> str:
        """The text as transformers' processor tokenises it. Only the marks give placeholders."""
        if not MARK.search(text):
            return text
        stray = re.escape(self.placeholder)
        return re.sub(
            f"{MARK.pattern}|{stray}",
            lambda found: self.layout(*size_of(found[1])).text if found[1] else "",
            text,
        )

    @functools.cached_property
    def _backend(self) -> Any:
        try:
            return from_transformers(self._class_name).from_pretrained(self._source, **self._given)
        except OSError:
            raise UserError(
                f"the image processor of {self._source} cannot be loaded. Add the model's "
                "preprocessor_config.json."
            ) from None


class _Tiles(ImageProcessor):
    """SmolVLM: square tiles of the image, if it is split, and then the whole image as one more."""

    placeholder = _slot = "<image>"
    _class_name = "Idefics3ImageProcessorPil"
    _options: ClassVar = {
        "do_image_splitting": _FLAG,
        "max_image_size": _EDGE,
        "do_resize": _FLAG,
        "size": _EDGE,
        "resample": _FILTER,
    }
    _needs_parts = True

    def _layout(self, width: int, height: int) -> ImageLayout:
        side = self._backend.max_image_size["longest_edge"]
        patch, scale = (
            self._config["vision_config"].get("patch_size", 32),
            self._config.get("scale_factor", 2),
        )
        token_side = patch * scale
        require(
            side >= patch and side // patch % scale == 0,  # the tower drops what is left of a patch
            f"A tile of {side} pixels is not a whole number of this model's tokens. Set max_image_size in "
            f"{_SETTING} to a multiple of {token_side}.",
        )
        across = side // token_side
        tile, border = self.placeholder * across**2, "<fake_token_around_image>"
        whole = f"{border}<global-img>{tile}{border}"
        rows, columns = self._splits(width, height, side) if self._backend.do_image_splitting else (1, 1)
        if rows == columns == 1:
            return ImageLayout(1, (across, across), whole)
        lines = (
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return ImageLayout(rows * columns + 1, (across, across), "\n".join([*lines, "", whole]))

    def changed_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._given, {"image_seq_len": math.prod(self.layout(1, 1).grid)}

    def _splits(self, width: int, height: int, side: int) -> tuple[int, int]:
        """The rows and columns of tiles. The processor's own `get_number_of_image_patches` can be one off."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if self._backend.do_resize:
            shape_only = np.empty((0, height, width))
            height, width = get_resize_output_image_size(shape_only, self._backend.size["longest_edge"])
        # The longer edge grows to a whole number of tiles. The other keeps the proportion, and then grows.
        along, proportion = math.ceil(max(width, height) / side), width / height
        if width >= height:
            return math.ceil(int(along * side / proportion) / side), along
        return along, math.ceil(int(along * side * proportion) / side)

    def pixels(self, picture: Image.Image) -> np.ndarray:
        # Every tile is resized or cut to the full square, so none is padded and the pixel mask is all ones.
        return np.asarray(self._backend([[picture]], do_pad=False)["pixel_values"][0], np.float32)


class _Patches(ImageProcessor):
    """Qwen: the whole image, resized to a whole number of tokens each way."""

    placeholder = "<|image_pad|>"
    _slot = "<|vision_start|><|image_pad|><|vision_end|>"
    _class_name = "Qwen2VLImageProcessorPil"
    _options: ClassVar = {"min_pixels": _COUNT, "max_pixels": _COUNT, "resample": _FILTER}

    def _layout(self, width: int, height: int) -> ImageLayout:
        token_side, size = self._backend.patch_size * self._backend.merge_size, self._backend.size
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        require(
            size["shortest_edge"] <= size["longest_edge"],
            f"min_pixels is {size['shortest_edge']}, more than max_pixels. Set both in {_SETTING}.",
        )
        try:
            resized = smart_resize(height, width, token_side, size["shortest_edge"], size["longest_edge"])
        except ValueError as error:
            raise UserError(
                f"the model cannot read an image of {width:,} x {height:,} ({error}). Crop or pad it."
            ) from None
        rows, columns = (edge // token_side for edge in resized)
        text = self._slot.replace(self.placeholder, self.placeholder * (rows * columns))
        return ImageLayout(1, (rows, columns), text)

    def changed_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        least, most = (self._backend.size[key] for key in ("shortest_edge", "longest_edge"))
        size = {"shortest_edge": least, "longest_edge": most}
        return self._given | {"size": size, "min_pixels": least, "max_pixels": most}, {}

    def pixels(self, picture: Image.Image) -> np.ndarray:
        return np.asarray(self._backend([picture], do_resize=True)["pixel_values"], np.float32)[None]


IMAGE_MODELS: dict[str, type[ImageProcessor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _Tiles),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _Patches),
}


def image_processor(source: str, config: dict[str, Any], backend: Any, options: Any) -> ImageProcessor | None:
    """The processor of a model that reads images. `backend` is transformers' tokenizer."""
    options = {} if options is None else options.to_dict() if hasattr(options, "to_dict") else options
    require(
        isinstance(options, Mapping),
        f"{_SETTING} is {options!r:.80}. Give a dict of names and values, such as {{'max_pixels': 200704}}.",
    )
    family = IMAGE_MODELS.get(config.get("model_type", ""))
    placeholder_id = backend.get_added_vocab().get(family.placeholder) if family else None
    if family is None or placeholder_id is None:
        require(
            not options,
            f"{_SETTING} sets {', '.join(map(repr, options))}, but the model reads only text. Unset it.",
        )
        return None
    return family(source, config, placeholder_id, dict(options))
