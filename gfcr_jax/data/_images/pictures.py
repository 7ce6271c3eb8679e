"""Decodes an image as a viewer shows it. Callers add the file and row to errors."""

import base64
import hashlib
import io
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from gfcr_jax.data._limits import MAX_IMAGE_PIXELS
from gfcr_jax.errors import UserError, require

# Not every format that Pillow knows: it would give an EPS file to Ghostscript to run.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_LARGE = f"is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
_THUMBNAIL_SIDE = 160


def decoded(source: BinaryIO | Image.Image, name: str) -> Image.Image:
    """The image upright and in RGB, with white behind what is transparent. Of several frames, the first."""
    try:
        picture = source if isinstance(source, Image.Image) else Image.open(source, formats=_FORMATS)
        width, height = picture.size
        require(width * height <= MAX_IMAGE_PIXELS, f"{name}, of {width:,} x {height:,}, {_TOO_LARGE}")
        require(width and height, f"{name} has no pixels. Replace it, or remove the row.")
        require(
            picture.mode != "F", f"{name} has floating-point pixels, of no known range. Save it in 8 bits."
        )
        return _in_rgb(ImageOps.exif_transpose(picture))
    except UserError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UserError(f"{name} {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise UserError(
            f"{name} is damaged, or is none of {', '.join(_FORMATS)}. Replace it, or remove the row."
        ) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise UserError(f"{name} is damaged or cut short ({error}). Replace it, or remove the row.") from None


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and so turn most greys white
        levels = np.asarray(picture).clip(0, 2**16 - 1)
        has_16_bits = picture.mode != "I" or levels.max() > 255
        picture = Image.fromarray((levels >> 8 if has_16_bits else levels).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    picture.info = {}
    return picture


def mark_of(picture: Image.Image) -> str:
    """The same for the same pixels, whatever file or object held them."""
    digest = hashlib.sha256(repr(picture.size).encode())
    digest.update(picture.tobytes())
    return f"<image:{digest.hexdigest()[:32]}>"


def as_png(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


def thumbnail_url(picture: Image.Image) -> str:
    """A data URL of a few kilobytes."""
    small = picture.copy()
    small.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    small.save(content := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
