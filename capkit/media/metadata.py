"""Keep a photo's metadata from stopping it.

capkit needs only a photo's orientation and colour profile. Pillow parses much more, gives up on the photo when any of
it is odd, and has no option to skip it. So a file that fails is tried again without the rest of its metadata.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from capkit.media.limits import MAX_HEADER_READS

ORIENTATION_TAG = 274
UPRIGHT = 1

_EXIF_PREFIX = b"Exif\0\0"
_INTEGER_TYPES = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # TIFF's type codes, as `struct` spells them
# The TIFF tags that say how the pixels are stored. All others are metadata.
_TIFF_PIXEL_TAGS = frozenset(
    {254, 256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 332}
    | {338, 339, 347, 512, 513, 514, 515, 517, 518, 519, 520, 521, 529, 530, 531, 532, 34675}
)
_PRIVATE_TIFF_TAG = 65_000
_JPEG_COLOUR_SEGMENT = re.compile(rb"JFIF.{8}|Adobe.{7}|ICC_PROFILE.{3}", re.DOTALL)  # at its least length
_PNG_PIXEL_CHUNKS = frozenset({b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"})
_PNG_COLOUR_TYPE = slice(25, 26)  # where the header has it
_PNG_TRANSPARENCY_LENGTHS = {b"\0": 2, b"\2": 6}  # of the one transparent colour of a grey or an RGB picture
# An entry in a HEIF or AVIF file's list of items, for EXIF or XMP. The first group is all before the item's type.
_METADATA_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", re.DOTALL)
# A HEIF box that rotates the picture by a quarter turn or more, or mirrors it.
_TURNING_BOX = re.compile(rb"\0\0\0\x09(?:irot[\x01-\x03]|imir)")


class Stripped(NamedTuple):
    """A file without its metadata."""

    content: bytes
    exif: bytes = b""  # what was taken out, if the orientation is to be read from it


def _tiff_entries(tiff: bytes) -> Iterator[tuple[int, int, str]]:
    """Yield the tag, the offset and the byte order of each entry in the first directory of TIFF or EXIF data."""
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):  # the data ends early
        magic, directory = struct.unpack_from(order + "HI", tiff, 2)
        if magic != 42:
            return
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for index in range(count):
            offset = directory + 2 + 12 * index
            (tag,) = struct.unpack_from(order + "H10x", tiff, offset)
            yield tag, offset, order


def exif_orientation(exif: bytes) -> int | None:
    """Return the orientation in EXIF data, whatever is wrong with its other entries. Pillow often loses it then."""
    tiff = exif.removeprefix(_EXIF_PREFIX)
    for tag, offset, order in _tiff_entries(tiff):
        (value_type,) = struct.unpack_from(order + "H", tiff, offset + 2)
        if tag == ORIENTATION_TAG and value_type in _INTEGER_TYPES:
            return struct.unpack_from(order + _INTEGER_TYPES[value_type], tiff, offset + 8)[0]
    return None


def heif_turns_itself(content: bytes) -> bool:
    """Whether a HEIF file has its own rotation, which the decoder applies. Its EXIF then only repeats it."""
    return _TURNING_BOX.search(content) is not None


def strip_jpeg(content: bytes) -> Stripped:
    """Drop a JPEG's application segments and comments, but for those that say how its colours are stored."""
    kept = [content[:2]]
    exif = b""
    offset = 2
    for _ in range(MAX_HEADER_READS):
        if content[offset : offset + 1] != b"\xff" or offset + 4 > len(content):
            break
        marker, length = struct.unpack_from(">BH", content, offset + 1)
        if marker == 0xDA:  # the pixels start
            break
        if marker == 0xFF:  # padding
            offset += 1
            continue
        segment = content[offset : offset + 2 + length]
        payload = segment[4:]
        is_metadata = 0xE0 <= marker <= 0xEF or marker == 0xFE
        if _JPEG_COLOUR_SEGMENT.match(payload) or not is_metadata:
            kept.append(segment)
        elif payload.startswith(_EXIF_PREFIX) and not exif:
            exif = payload
        offset += len(segment)
    kept.append(content[offset:])
    return Stripped(b"".join(kept), exif)


def strip_png(content: bytes) -> Stripped:
    """Drop all of a PNG's chunks but those that hold pixels. Compressed text is never unpacked."""
    view = memoryview(content)
    kept = [view[:8]]
    exif = b""
    transparency_length = _PNG_TRANSPARENCY_LENGTHS.get(content[_PNG_COLOUR_TYPE], 0)
    offset = 8
    for _ in range(MAX_HEADER_READS):
        if offset + 8 > len(content):
            break
        length, kind = struct.unpack_from(">I4s", content, offset)
        chunk = view[offset : offset + length + 12]  # length, kind, data and checksum
        is_cut_transparency = kind == b"tRNS" and length < transparency_length
        if kind in _PNG_PIXEL_CHUNKS and not is_cut_transparency:
            kept.append(chunk)
        elif kind == b"eXIf":
            exif = bytes(chunk[8:-4])
        offset += len(chunk)
    kept.append(view[offset:])
    return Stripped(b"".join(kept), exif)


def strip_tiff(content: bytes) -> Stripped:
    """Replace each of a TIFF's metadata entries by a private one that readers skip, so that no offset moves."""
    edited = bytearray(content)
    for tag, offset, order in _tiff_entries(content):
        if tag not in _TIFF_PIXEL_TAGS:
            struct.pack_into(order + "HHII", edited, offset, _PRIVATE_TIFF_TAG, 4, 1, 0)
    return Stripped(bytes(edited))


def strip_heif(content: bytes) -> Stripped:
    """Give the EXIF and XMP items of a HEIF or AVIF file a type that readers skip, so that no offset moves."""
    return Stripped(_METADATA_ITEM.sub(rb"\1skip", content))
