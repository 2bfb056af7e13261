"""Turn a photo in any form into the pixels that an extractor reads.

A photo is decoded, brought to RGB, resized and turned upright. A large one is made small as early as its format allows:
a JPEG inside its decoder, a video frame in its colour conversion, and any other right after decoding.
"""

import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from capkit.config import Preprocessing
from capkit.errors import PhotoError
from capkit.media import formats, metadata
from capkit.media.colours import to_rgb
from capkit.media.limits import SMALL_SIDE, RefusedError, check_size, decoding_memory, reduction_factors
from capkit.media.video import DecodedFrame, Frame

PhotoLike = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | Image.Image
    | np.ndarray
    | Frame
    | DecodedFrame
)
Size = tuple[int, int]  # width and height

# What makes a photo upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_MAX_STRIPPED_BYTES = 200_000_000  # a file is stripped of its metadata in memory

_MIN_CONTRAST = 12  # the standard deviation of a frame's levels, below which it is nearly blank
_MAX_ANIMATION_FRAMES = 100  # that are searched for a picture
_MAX_ANIMATION_PIXELS = 100_000_000

# A caller may give one open file, or one PIL image that has not been loaded yet, to several threads at once.
_READ_LOCKS = [threading.Lock() for _ in range(61)]


class NamedBytes(bytes):
    """A photo's bytes, with the name that an error should give for them."""

    name: str

    def __new__(cls, content: bytes, name: str = "") -> "NamedBytes":
        named = super().__new__(cls, content)
        named.name = name
        return named


class LoadedPhoto(NamedTuple):
    """A photo as an extractor reads it, with its original size."""

    pixels: np.ndarray  # uint8 [size, size, 3]. The extractor normalises, so a quarter of the bytes travel to a GPU
    size: Size  # of the upright original, in which boxes are measured


class _Decoded(NamedTuple):
    image: Image.Image  # upright RGB, at the size asked for
    original_size: Size  # upright


@dataclass(frozen=True)
class _Target:
    """The size that a photo is wanted in."""

    size_for: Callable[[Size], Size]  # from the upright original's size
    resample: Image.Resampling = Image.Resampling.BICUBIC


def _read_lock(photo: object) -> threading.Lock:
    return _READ_LOCKS[id(photo) % len(_READ_LOCKS)]


def _orientation(image: Image.Image, exif: bytes = b"") -> int:
    """Return the EXIF orientation of a loaded image. One that cannot be read counts as upright."""
    orientation = None
    with suppress(Exception):  # Pillow's parser raises errors of every kind on odd metadata
        orientation = metadata.exif_orientation(exif or image.info.get("exif") or b"")
        if orientation is None:
            orientation = image.getexif().get(metadata.ORIENTATION_TAG)  # it also looks in XMP and in PNG text
    return next((known for known in _TURNS if known == orientation), metadata.UPRIGHT)


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _turned_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def _fit(
    image: Image.Image, orientation: int, target: _Target, stored_size: Size, extent: tuple[float, float]
) -> _Decoded:
    """Bring a loaded image to upright RGB at the target's size.

    `stored_size` is its size in the file, and `extent` is what the decoder has reduced that to, before rounding up.
    """
    original_size = _turned_size(stored_size, orientation)
    wanted_size = target.size_for(original_size)
    if max(stored_size) <= SMALL_SIDE:
        # Resizing before turning would round differently, and give other pixels than an upright copy of the photo.
        upright = _turned(to_rgb(image), orientation)
        return _Decoded(upright.resize(wanted_size, target.resample), original_size)
    wanted_size = _turned_size(wanted_size, orientation)
    across, down = reduction_factors(image.size, wanted_size)
    box = (0, 0, extent[0] / across, extent[1] / down)
    resized = to_rgb(image, (across, down)).resize(wanted_size, target.resample, box)
    return _Decoded(_turned(resized, orientation), original_size)


def _may_be_animated(image: Any) -> bool:
    """A GIF is not asked, since it would read on to find out, and fail if only its later frames are damaged."""
    return image.format == "GIF" or (image.format in ("PNG", "WEBP", "AVIF") and image.is_animated)


def _contrast(decoded: _Decoded) -> float:
    return float(np.asarray(decoded.image).std(axis=(0, 1)).max())


def _fit_animation(image: Image.Image, orientation: int, target: _Target) -> _Decoded:
    """Return an animation's first frame or, if that is nearly blank, as in a fade, the one with the most contrast."""
    size = image.size
    best = _fit(image, orientation, target, size, size)
    if _contrast(best) >= _MIN_CONTRAST:
        return best
    with suppress(Exception):  # the animation has ended, or its rest is damaged
        for index in range(1, min(_MAX_ANIMATION_FRAMES, _MAX_ANIMATION_PIXELS // (size[0] * size[1]))):
            image.seek(index)
            if image.size != size:  # a GIF can grow past the size that was checked
                break
            image.load()
            best = max(best, _fit(image, orientation, target, size, size), key=_contrast)
    return best


def _decode_once(file: IO[bytes], photo_format: formats.PhotoFormat, exif: bytes, target: _Target) -> _Decoded:
    """Check a file's size against the limits, and decode it as small as the target allows."""
    image = photo_format.open(file)
    bytes_per_pixel = formats.bytes_per_pixel(photo_format, image)
    check_size(image.width, image.height, bytes_per_pixel)
    with decoding_memory.reserve(int(image.width * image.height * bytes_per_pixel)):
        if _may_be_animated(image):
            image.load()
            return _fit_animation(image, _orientation(image, exif), target)
        if photo_format.name != "JPEG" or max(image.size) <= SMALL_SIDE:
            image.load()
            return _fit(image, _orientation(image, exif), target, image.size, image.size)
        stored_size = image.size
        orientation = _orientation(image, exif)
        wanted_size = _turned_size(target.size_for(_turned_size(stored_size, orientation)), orientation)
        factor = min(reduction_factors(stored_size, wanted_size))
        drafted = image.draft(None, (image.width // factor, image.height // factor))  # by 1, 2, 4 or 8
        image.load()
        return _fit(image, orientation, target, stored_size, drafted[1][2:] if drafted else stored_size)


def _decode_file(file: IO[bytes], target: _Target) -> _Decoded:
    """Decode a file. If that fails, its metadata may be the cause, so try once more without it."""
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read())
    photo_format = formats.identify(file)
    try:
        return _decode_once(file, photo_format, b"", target)
    except (RefusedError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception:
        if photo_format.strip is None or file.seek(0, os.SEEK_END) > _MAX_STRIPPED_BYTES:
            raise
    file.seek(0)
    stripped = photo_format.strip(file.read())
    return _decode_once(io.BytesIO(stripped.content), photo_format, stripped.exif, target)


def _read_open_file(file: Any) -> bytes:
    """Read all of a caller's file, from its start, and leave its position as it was."""
    if isinstance(file, io.TextIOBase):
        raise RefusedError('it is open as text. Open it with "rb"')
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read()
    with _read_lock(file):
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
    return content


def _image_of_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise RefusedError(f"it must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}")
    return Image.fromarray(array)


def _decode_any(photo: PhotoLike, target: _Target) -> _Decoded:
    if isinstance(photo, str | os.PathLike):
        with Path(photo).open("rb") as file:
            return _decode_file(file, target)
    if isinstance(photo, bytes | bytearray | memoryview):
        return _decode_file(io.BytesIO(photo), target)
    if hasattr(photo, "read"):
        return _decode_file(io.BytesIO(_read_open_file(photo)), target)
    if isinstance(photo, Frame):
        photo = photo.decode(lambda size: max(target.size_for(size)))
    if isinstance(photo, DecodedFrame):
        return _Decoded(photo.image.resize(target.size_for(photo.size), target.resample), photo.size)
    if isinstance(photo, np.ndarray):
        photo = _image_of_array(photo)
    if not isinstance(photo, Image.Image):
        raise RefusedError("it must be a path, bytes, an open file, a PIL image or an array")
    if 0 in photo.size:
        raise RefusedError("it has no pixels")
    check_size(photo.width, photo.height, bytes_per_pixel=4)
    with _read_lock(photo):
        photo.load()
        orientation = _orientation(photo)
    return _fit(photo, orientation, target, photo.size, photo.size)


def _name_of(photo: object) -> str:
    if isinstance(photo, str | os.PathLike):
        return os.fsdecode(photo)
    name = getattr(photo, "name", None)
    return name if isinstance(name, str) else f"the given {type(photo).__name__}"


def _decode(photo: PhotoLike, target: _Target) -> _Decoded:
    """Decode a photo. Whatever goes wrong is a PhotoError, since decoders raise errors of every kind on damage."""
    try:
        return _decode_any(photo, target)
    except PhotoError:
        raise
    except MemoryError:
        cause = "there is not enough memory to decode it. Scale it down"
    except Image.DecompressionBombError:
        cause = "it has more megapixels than the limit for its format. Scale it down"
    except RefusedError as error:
        cause = str(error)
    except Exception as error:
        detail = str(error).strip().rstrip(".") or type(error).__name__
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({detail})"
    raise PhotoError(f"Cannot read {_name_of(photo)}: {cause}.")


def load_photo(photo: PhotoLike, preprocessing: Preprocessing) -> LoadedPhoto:
    """Return a photo's pixels as an extractor reads them, and its original size, or raise a PhotoError.

    Captioning, extraction and training all come through here, so a photo has the same pixels in each.
    """
    square = (preprocessing.size, preprocessing.size)
    target = _Target(lambda _: square, Image.Resampling[preprocessing.resample.upper()])
    decoded = _decode(photo, target)
    return LoadedPhoto(np.asarray(decoded.image), decoded.original_size)


def load_pixels(photo: PhotoLike, preprocessing: Preprocessing) -> np.ndarray:
    """Return the pixels of `load_photo` alone: uint8 [size, size, 3]."""
    return load_photo(photo, preprocessing).pixels


def thumbnail(photo: PhotoLike, longest_side: int) -> Image.Image:
    """Return a photo upright and in RGB, in its own proportions, with no side longer than `longest_side`."""

    def size_for(size: Size) -> Size:
        scale = min(1, longest_side / max(size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    image = _decode(photo, _Target(size_for)).image
    image.info = {}  # so that a saved thumbnail does not carry the photo's comments
    return image
