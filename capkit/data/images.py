"""A photo in any form becomes the pixels that an extractor reads."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from capkit.config import Preprocessing
from capkit.errors import PhotoError

PhotoLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp", ".avif"})
# Pillow reads many more, and starts Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def photos_under(folder: Path) -> list[Path]:
    """The photos in a folder and its subfolders, in order of name. Hidden files and folders are left out."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        visible = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        found += [path for path in visible if path.suffix.lower() in PHOTO_SUFFIXES]
    return found


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # it would copy even an upright photo
        image = ImageOps.exif_transpose(image)
    image.load()
    if image.mode.startswith("I"):  # 16-bit grey: `convert` would clip it to white
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # what lies under transparent pixels is arbitrary; viewers show white
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode(photo: PhotoLike) -> Image.Image:
    if isinstance(photo, Image.Image):
        return _upright_rgb(photo)
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.ndim < 2 or photo.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(f"it must be uint8 [height, width, 3], not {photo.dtype} {list(photo.shape)}")
        return _upright_rgb(Image.fromarray(photo))
    if not isinstance(photo, bytes | str | os.PathLike):
        raise ValueError("it must be a path, bytes, a PIL image or an array")
    with Image.open(io.BytesIO(photo) if isinstance(photo, bytes) else photo, formats=_FORMATS) as image:
        return _upright_rgb(image)


def open_photo(photo: PhotoLike) -> Image.Image:
    """Upright, and in RGB."""
    name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else f"the given {type(photo).__name__}"
    try:
        return _decode(photo)
    except UnidentifiedImageError:
        raise PhotoError(f"Cannot read {name}: it is not a photo in a known format ({', '.join(_FORMATS)}).") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise PhotoError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def load_pixels(photo: PhotoLike, preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [size, size, 3]. The extractor normalises, so a quarter of the bytes travel to a GPU."""
    resample = Image.Resampling[preprocessing.resample.upper()]
    return np.asarray(open_photo(photo).resize((preprocessing.size, preprocessing.size), resample))
