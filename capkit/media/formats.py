"""The photo formats: how each is recognised by its content, opened, and how much memory its decoder needs.

Pillow reads many more, and starts Ghostscript for one of them, so only these plugins are ever called. Each is imported
when its first photo arrives.
"""

import io
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import IO, Any

from PIL import Image

from capkit.media import metadata
from capkit.media.limits import MAX_HEADER_READS, MAX_PIXELS, RefusedError

# capkit has its own limits, and does not use the metadata that Pillow warns about.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Png|Jpeg)ImagePlugin")

_HEADER_BYTES = 64
_READS_PER_PIXEL = 4  # at worst, in a run-length BMP one pixel wide
_PILLOW_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class PhotoFormat:
    """One kind of photo file, and how to open it."""

    name: str
    signature: bytes  # a regular expression for the start of the file
    open: Callable[[IO[bytes]], Image.Image]  # reads the header only; `load` then decodes
    bytes_per_pixel: float  # at the decoder's peak, with Pillow's own copy of four bytes
    strip: Callable[[bytes], metadata.Stripped] | None = None  # for a decoder that metadata can stop


def _import_decoder(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise RefusedError(f"its format needs another package. Run: pip install {package}") from None


class _LimitedReader:
    """A file that allows only so many reads, so that megabytes of junk cannot stall Pillow's parsers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.reads_left = MAX_HEADER_READS

    def read(self, size: int = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise RefusedError("it is damaged, and full of data that is no part of a picture")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _pillow_plugin(name: str) -> Callable[[IO[bytes]], Image.Image]:
    """Return a function that opens a file with one of Pillow's plugins.

    `Image.open` would refuse a 200-megapixel photo, by a limit that belongs to the whole process.
    """

    def open_file(file: IO[bytes]) -> Image.Image:
        plugin = import_module(f"PIL.{name}ImagePlugin")
        reader = _LimitedReader(file)
        image = getattr(plugin, f"{name}ImageFile")(reader)
        reader.reads_left += _READS_PER_PIXEL * image.width * image.height
        return image

    return open_file


def _open_jpeg(file: IO[bytes]) -> Image.Image:
    """Open a JPEG file of up to `MAX_PIXELS`.

    Pillow 13.1 applies the process's limit inside this plugin too. It is raised only while a larger header is read.
    """
    open_file = _pillow_plugin("Jpeg")
    try:
        return open_file(file)
    except Image.DecompressionBombError:
        file.seek(0)
    with _PILLOW_LIMIT_LOCK:
        usual_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses a picture of over twice this
        try:
            return open_file(file)
        finally:
            Image.MAX_IMAGE_PIXELS = usual_limit


def _open_heif(file: IO[bytes]) -> Image.Image:
    """Open a HEIF file. Its decoder ignores the EXIF orientation, which is put back if nothing else turns the photo."""
    pillow_heif = _import_decoder("pillow_heif", "pillow-heif")
    content = file.read()
    image = pillow_heif.HeifImageFile(io.BytesIO(content))
    exif = Image.Exif()
    exif[metadata.ORIENTATION_TAG] = metadata.UPRIGHT
    if image.info.get("original_orientation") in range(2, 9) and not metadata.heif_turns_itself(content):
        exif[metadata.ORIENTATION_TAG] = image.info["original_orientation"]
    image.info["exif"] = exif.tobytes()
    return image


class _JpegXlImage(Image.Image):
    """A JPEG XL photo that knows its size at once, and is decoded by `load`. The decoder turns it upright."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._decoder = _import_decoder("pylibjxl", "pylibjxl")
        self._content = file.read()
        header = self._decoder.probe(self._content)
        self._size = (header["width"], header["height"])
        self._mode = "RGB"

    def load(self) -> Any:
        if self._content:
            pixels = self._decoder.decode(self._content)
            decoded = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
            self._content = b""
            self.im = decoded.im
            self._size = decoded.size
            self._mode = decoded.mode
        return super().load()


FORMATS = (
    PhotoFormat("JPEG", rb"\xff\xd8\xff", _open_jpeg, 4, metadata.strip_jpeg),
    PhotoFormat("PNG", rb"\x89PNG", _pillow_plugin("Png"), 4, metadata.strip_png),
    PhotoFormat("WebP", rb"RIFF....WEBP", _pillow_plugin("WebP"), 17),
    PhotoFormat("GIF", rb"GIF8[79]a", _pillow_plugin("Gif"), 7),
    PhotoFormat("BMP", rb"BM", _pillow_plugin("Bmp"), 4),
    PhotoFormat("TIFF", rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0", _pillow_plugin("Tiff"), 8, metadata.strip_tiff),
    PhotoFormat("AVIF", rb"....ftyp(....){0,6}avi[fs]", _pillow_plugin("Avif"), 17, metadata.strip_heif),
    PhotoFormat("HEIF", rb"....ftyp(he[iv].|m[is]f1)", _open_heif, 8, metadata.strip_heif),
    PhotoFormat("JPEG XL", rb"\xff\x0a|\0\0\0\x0cJXL ", _JpegXlImage, 17),
)


def identify(file: IO[bytes]) -> PhotoFormat:
    """Return the format of a file, and rewind it. Raise a RefusedError if it is none of `FORMATS`."""
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    for photo_format in FORMATS:
        if re.match(photo_format.signature, header, re.DOTALL):
            return photo_format
    names = ", ".join(photo_format.name for photo_format in FORMATS)
    raise RefusedError(f"it is not a photo in a known format ({names})")


def bytes_per_pixel(photo_format: PhotoFormat, image: Any) -> float:
    """Return how much memory decoding an opened image takes, for each of its pixels."""
    if photo_format.name != "JPEG" or not image.info.get("progressive"):
        return photo_format.bytes_per_pixel
    # A progressive JPEG keeps two bytes for every stored sample until its last scan, however small it is decoded.
    samples = [across * down for _, across, down, _ in image.layer]
    return max(photo_format.bytes_per_pixel, 2 * sum(samples) / max(1, *samples))
