"""Photos in every format, colour mode and size give the right pixels, or an error that names the cause."""

import io
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, JpegImagePlugin

from capkit.config import Preprocessing
from capkit.errors import PhotoError
from capkit.media.fingerprint import fingerprint
from capkit.media.formats import identify
from capkit.media.images import load_photo, load_pixels, thumbnail
from capkit.media.limits import MemoryBudget, RefusedError
from tests.media.support import (
    CAT,
    FORMATS,
    PICTURE,
    SMALL,
    STORED_AS,
    difference,
    encode,
    exif_with,
    open_photo,
    png_chunk,
)

USUAL = Preprocessing(224, "bicubic")
GREY = PICTURE.convert("L").point(lambda level: min(255, 2 * level))  # it reaches white


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_under_any_name(tmp_path, kind):
    path = tmp_path / "фото [1] (copy).JPG"
    path.write_bytes(encode(PICTURE, kind))
    assert difference(path, PICTURE) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation(kind):
    for orientation, turn in STORED_AS.items():
        photo = encode(PICTURE.transpose(turn), kind, exif=exif_with(orientation))
        assert difference(photo, PICTURE) < 3, orientation
        assert load_photo(photo, SMALL).size == PICTURE.size


def test_every_colour_mode():
    for mode, kind in (("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")):
        assert difference(encode(PICTURE.convert(mode), kind), PICTURE) < 3, (mode, kind)
    for mode, kind in (("L", "JPEG"), ("LA", "PNG"), ("L", "JXL")):
        assert difference(encode(GREY.convert(mode), kind), GREY) < 2, (mode, kind)


@pytest.mark.parametrize("scale", [1, 12])
def test_transparency_becomes_white(scale):
    picture = PICTURE.resize((96 * scale, 64 * scale))
    framed = ImageOps.expand(picture.convert("RGBA"), 20 * scale, (255, 0, 0, 0))
    assert difference(framed, ImageOps.expand(picture, 20 * scale, "white")) == 0


def logo(colour, alpha=255):
    picture = Image.new("RGBA", (96, 64), (*colour, 0))
    picture.paste((*colour, alpha), (20, 20, 70, 40))
    return picture


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
@pytest.mark.parametrize(("level", "background"), [(255, 0), (220, 0), (120, 255), (0, 255)])
def test_a_logo_gets_a_background_that_it_shows_on(mode, kind, level, background):
    pixels = np.asarray(open_photo(encode(logo((level,) * 3).convert(mode), kind, lossless=True)))
    assert pixels[0, 0].tolist() == [background] * 3
    assert pixels[30, 40].tolist() == [level] * 3


def test_a_faint_white_watermark_shows_and_a_page_with_round_corners_stays_white():
    assert open_photo(logo((255, 255, 255), alpha=100)).getextrema() == ((0, 100),) * 3
    page = Image.new("RGBA", (96, 64), "white")
    page.paste("black", (10, 10, 80, 14))
    page.paste((0, 0, 0, 0), (0, 0, 3, 3))
    assert open_photo(page).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_gives_its_first_frame_unless_it_fades_in(kind):
    def animation(first, *others):
        return encode(first, kind, save_all=True, append_images=others)

    for colour in ("black", "white"):
        blank = Image.new("RGB", PICTURE.size, colour)
        fade = [Image.blend(blank, PICTURE, share) for share in (0.05, 0.5, 1, 0.5, 0)]
        assert difference(animation(*fade), PICTURE) < 4
    assert difference(animation(*fade[1:]), fade[1]) < 4


def test_a_gif_whose_later_frames_are_cut_off_gives_a_whole_one():
    frames = [Image.new("RGB", PICTURE.size), PICTURE, ImageOps.invert(PICTURE)]
    gif = encode(frames[0], "GIF", save_all=True, append_images=frames[1:])
    assert difference(gif[:-500], PICTURE) < 4


@pytest.mark.parametrize(
    ("dtype", "white", "hot"), [(np.uint16, 1023, 65_535), (np.uint16, 255, 4095), (np.float32, 1, 1e30)]
)
def test_hot_pixels_do_not_darken_deep_grey(dtype, white, hot):
    values = (np.asarray(GREY, np.float64) * white / 255).astype(dtype)
    values[0, :5] = hot
    levels = np.asarray(open_photo(encode(Image.fromarray(values), "TIFF")), int)[..., 0]
    assert np.abs(levels - GREY)[1:].max() <= 1
    assert levels[0, 0] == 255


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        (np.uint16, 65_535, "PNG"),
        (np.uint16, 65_535, "TIFF"),
        (np.uint16, 4095, "PNG"),
        (np.uint16, 1023, "TIFF"),
        (np.int32, 255, "TIFF"),
        (np.int32, 2**31 - 1, "TIFF"),
        (np.float32, 1, "TIFF"),
        (np.float32, 255, "TIFF"),
        (np.float32, 65_535, "TIFF"),
    ],
)
def test_deep_grey_keeps_its_brightness(dtype, white, kind):
    deep = Image.fromarray((np.asarray(GREY, np.float64) * white / 255).astype(dtype))
    levels = np.asarray(open_photo(encode(deep, kind)))[..., 0]
    assert np.abs(levels.astype(int) - np.asarray(GREY)).max() <= 1


def test_a_dark_tiff_that_declares_twelve_bits_stays_dark():
    pixels = bytes.fromhex("100200")  # 256 and 512, of 4095
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    tiff = b"II*\0" + struct.pack("<I", 12) + pixels + b"\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    assert np.asarray(open_photo(tiff))[0, :, 0].tolist() == [16, 32]


@pytest.mark.parametrize("preprocessing", [SMALL, USUAL])
def test_a_photo_of_usual_size_is_only_turned_and_resized(preprocessing):
    photo = encode(CAT.resize((640, 427)), "JPEG", exif=exif_with(6))
    plain = ImageOps.exif_transpose(Image.open(io.BytesIO(photo)))
    expected = plain.resize((preprocessing.size, preprocessing.size), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(load_pixels(photo, preprocessing), expected)


@pytest.mark.parametrize(("kind", "orientation"), [("JPEG", 1), ("JPEG", 6), ("JPEG", 7), ("PNG", 8), ("TIFF", 6)])
def test_a_large_photo_is_close_to_a_plain_resize_and_keeps_its_size(kind, orientation):
    upright = CAT.resize((1603, 1401))
    stored = upright.transpose(STORED_AS[orientation]) if orientation > 1 else upright
    loaded = load_photo(encode(stored, kind, exif=exif_with(orientation), compress_level=0), USUAL)
    expected = np.asarray(upright.resize((224, 224), Image.Resampling.BICUBIC))
    assert loaded.size == (1603, 1401)
    assert np.abs(loaded.pixels.astype(int) - expected).mean() < 1


def test_a_twelve_megapixel_jpeg_is_decoded_at_an_eighth():
    photo = encode(Image.new("RGB", (4032, 3024)), "JPEG")
    real_load = JpegImagePlugin.JpegImageFile.load
    with mock.patch.object(JpegImagePlugin.JpegImageFile, "load", autospec=True, side_effect=real_load) as load:
        load_pixels(photo, USUAL)
    assert load.call_args.args[0].size == (504, 378)


def test_a_thumbnail_is_upright_in_proportion_and_without_comments():
    photo = encode(CAT.resize((1200, 600)), "JPEG", exif=exif_with(6), comment="private")
    small = thumbnail(photo, 100)
    assert small.size == (50, 100)
    assert b"private" not in encode(small, "JPEG")


def png_header(width, height):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header


@pytest.mark.parametrize(
    ("size", "phrase"), [((60_000, 60_000), "250 megapixels"), ((100_000_000, 1), "a side may have 100,000")]
)
def test_a_picture_past_the_limits_is_refused_from_its_header(tmp_path, size, phrase):
    path = tmp_path / "huge.png"
    path.write_bytes(png_header(*size) + png_chunk(b"IDAT", b""))
    with pytest.raises(PhotoError, match=f"huge.png.*{phrase}"):
        load_pixels(path, SMALL)


@pytest.mark.parametrize("photo_format", ["JPEG", "PNG", "BMP"])
def test_pillows_own_limit_neither_applies_nor_changes(monkeypatch, photo_format):
    photo = encode(PICTURE, photo_format)
    expected = load_pixels(photo, SMALL)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(load_pixels(photo, SMALL), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_a_jpeg_past_the_limit_is_not_called_damaged():
    photo = bytearray(encode(PICTURE, "JPEG"))
    struct.pack_into(">HH", photo, photo.index(b"\xff\xc0") + 5, 20_000, 20_000)
    with pytest.raises(PhotoError, match=r"megapixels.*Scale it down"):
        load_pixels(photo, SMALL)


def test_a_progressive_jpeg_has_the_limit_that_its_decoder_needs():
    photo = bytearray(encode(PICTURE, "JPEG", progressive=True, subsampling=0))
    struct.pack_into(">HH", photo, photo.index(b"\xff\xc2") + 5, 15_000, 15_000)
    with pytest.raises(PhotoError, match="208 megapixels"):
        load_pixels(photo, SMALL)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_the_largest_photos_are_read_under_a_two_gigabyte_cap(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "phone.jpg")
    compressor = zlib.compressobj(1)
    rows = (b"\0" + bytes([90, 90, 90, 255]) * 13_000) * 100
    pixels = b"".join(compressor.compress(rows) for _ in range(130)) + compressor.flush()
    (tmp_path / "map.png").write_bytes(
        png_header(13_000, 13_000) + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")
    )
    program = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from capkit.config import Preprocessing
from capkit.media.images import load_pixels
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
print(*ThreadPoolExecutor(3).map(lambda path: load_pixels(path, Preprocessing(224, "bicubic")).mean(), sys.argv[1:]))
"""
    photos = [tmp_path / name for name in ("phone.jpg", "map.png", "map.png")]
    child = subprocess.run([sys.executable, "-c", program, *photos], capture_output=True, text=True)
    assert (child.stdout, child.stderr) == ("90.0 90.0 90.0\n", "")


def test_pictures_that_do_not_fit_together_take_turns():
    budget = MemoryBudget(10)
    entered = threading.Event()

    def decode():
        with budget.reserve(6):
            entered.set()

    with budget.reserve(6):
        threading.Thread(target=decode).start()
        with budget.reserve(4):
            assert not entered.wait(0.05)
    assert entered.wait(30)


def test_one_open_file_or_unloaded_image_serves_many_threads(tmp_path):
    path = tmp_path / "cat.jpg"
    CAT.save(path)
    expected = load_pixels(path, SMALL)
    with path.open("rb") as file, Image.open(path) as image, ThreadPoolExecutor(4) as pool:
        file.seek(7)
        for pixels in pool.map(load_pixels, [image] * 8 + [file] * 8, [SMALL] * 16):
            np.testing.assert_array_equal(pixels, expected)
        assert file.tell() == 7
    with path.open() as text, pytest.raises(PhotoError, match=r'cat\.jpg.*"rb"'):
        load_pixels(text, SMALL)


@cache
def small_photo(kind):
    return encode(PICTURE.resize((24, 16)), kind, exif=exif_with(6))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@given(changes=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), max_size=4), kept=st.floats(0, 3))
def test_damage_gives_a_picture_or_a_photo_error(kind, changes, kept):
    photo = bytearray(small_photo(kind))
    for place, byte in changes:
        photo[int(place**3 * (len(photo) - 1))] = byte  # mostly in the header
    try:
        assert load_pixels(photo[: int(kept * len(photo))], SMALL).shape == (24, 24, 3)
    except PhotoError as error:
        assert str(error).startswith("Cannot read the given bytearray: ")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_photo_that_is_cut_off_is_an_error(kind):
    whole = encode(PICTURE, kind)
    with pytest.raises(PhotoError):
        load_pixels(whole[: len(whole) * 2 // 3], SMALL)


def test_a_decoders_own_words_come_after_plain_ones():
    with pytest.raises(PhotoError, match=r"it is damaged or cut short \(.+\)\.$"):
        load_pixels(encode(PICTURE, "JPEG")[:300], SMALL)


def test_a_missing_decoder_is_named():
    photo = encode(PICTURE, "JXL")
    with mock.patch.dict(sys.modules, pylibjxl=None), pytest.raises(PhotoError, match="pip install pylibjxl"):
        load_pixels(photo, SMALL)


def test_a_fingerprint_follows_the_content(tmp_path):
    content = bytes(3 * 2**20)
    (tmp_path / "a.bmp").write_bytes(content)
    assert fingerprint(tmp_path / "a.bmp") == fingerprint(content) == len(content) << 32 | zlib.crc32(content)
    assert fingerprint(content) != fingerprint(content[:2_000_000] + b"\1" + content[2_000_001:])


@pytest.mark.parametrize(
    ("kind", "junk_before", "junk"),
    [
        ("JPEG", b"\xff\xdb", b"\0"),
        ("JPEG", b"\xff\xdb", b"\xff"),
        ("JPEG", b"\xff\xdb", b"\xff\xfe\0\x02"),
        ("PNG", png_chunk(b"IEND", b""), png_chunk(b"juNk", b"")),
        ("GIF", b",\0\0\0\0", b"\0"),
    ],
    ids=["zeros", "padding", "empty comments", "empty chunks after the pixels", "GIF"],
)
def test_megabytes_of_junk_are_refused_without_being_read(kind, junk_before, junk):
    content = encode(Image.new("1", (8, 8)), kind)
    file = io.BytesIO(content[: content.index(junk_before)] + junk * (20_000_000 // len(junk)))
    with pytest.raises(RefusedError):
        identify(file).open(file).load()
    assert file.tell() < 1_000_000
    with pytest.raises(PhotoError, match="no part of a picture"):
        load_pixels(file, USUAL)


def test_a_jpeg_with_some_junk_in_its_header_is_still_read():
    clean = encode(PICTURE, "JPEG")
    with_junk = clean[:20] + bytes(50_000) + clean[20:]
    np.testing.assert_array_equal(load_pixels(with_junk, USUAL), load_pixels(clean, USUAL))
