"""Write the inputs of `benchmarks.wide`. All are made from the sample photo and seeded noise, so none is downloaded."""

import json
import shutil
from pathlib import Path
from typing import Any

import av
import numpy as np
import pillow_heif
from PIL import Image

from capkit.bench.training import generated_captions
from capkit.config import BUNDLED_MODEL, SAMPLE_PHOTO, read_config
from capkit.text.vocabulary import SPECIAL_TOKENS

_SMALL_PHOTO = (640, 480)
_LARGE_PHOTO = (4032, 3024)
_FRAME_RATE = 30
_GRAIN = 3  # levels of noise. Without it an enlarged photo would compress, and decode, unlike a camera's
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"compress_level": 1},
    ".heic": {"quality": 50, "enc_params": {"preset": "ultrafast"}},
    ".jpg": {"quality": 92},
}


def _picture(size: tuple[int, int], seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    with Image.open(SAMPLE_PHOTO) as sample:
        smooth = np.asarray(sample.rotate(random.uniform(0, 360)).resize(size), np.int16)
    grain = random.integers(-_GRAIN, _GRAIN + 1, (size[1], size[0], 1), np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def _write_photos(folder: Path, suffix: str, size: tuple[int, int], count: int) -> None:
    """Write copies of one photo. Each is decoded anew."""
    folder.mkdir()
    first = folder / f"0{suffix}"
    _picture(size, 0).save(first, **_SAVE_OPTIONS[suffix])
    for index in range(1, count):
        shutil.copyfile(first, folder / f"{index}{suffix}")


def _write_video(path: Path, size: tuple[int, int], seconds: int) -> None:
    """Write H.264 that pans across a picture. Two seconds are encoded, and their packets repeat."""
    width, height = size
    frames = 2 * _FRAME_RATE
    scene = np.asarray(_picture((width + 4 * frames, height), 0))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", _FRAME_RATE, {"preset": "veryfast"}, width=width, height=height)
        packets: list[Any] = []
        for index in range(frames):
            frame = av.VideoFrame.from_ndarray(scene[:, 4 * index : 4 * index + width], "rgb24")
            frame.pts = index
            packets += stream.encode(frame)
        packets += stream.encode()
        for first_frame in range(0, seconds * _FRAME_RATE, frames):
            for packet in packets:
                repeat = av.Packet(bytes(packet))
                repeat.stream = stream
                repeat.time_base = packet.time_base
                repeat.is_keyframe = packet.is_keyframe
                repeat.pts = packet.pts + first_frame
                repeat.dts = packet.dts + first_frame
                container.mux(repeat)


def _write_dataset(folder: Path, photos: int, with_files: bool = True) -> None:
    """Write a Karpathy file, in which every fourth photo is for validation, and a results file for all of them."""
    folder.mkdir()
    words = read_config(BUNDLED_MODEL).vocabulary[len(SPECIAL_TOKENS) :]
    images = []
    results = []
    for index, (result, *captions) in enumerate(generated_captions(photos, words)):
        name = f"{index}.jpg"
        sentences = [{"raw": caption} for caption in captions]
        images.append({"filename": name, "split": "train" if index % 4 else "val", "sentences": sentences})
        results.append({"image_id": name, "caption": result})
        if with_files:
            _picture(_SMALL_PHOTO, index).save(folder / name, quality=92)
    (folder / "dataset.json").write_text(json.dumps({"images": images}))
    folder.with_suffix(".json").write_text(json.dumps(results))


def write_inputs(folder: Path) -> None:
    """Fill a new folder with every case's inputs, under the names that the cases use."""
    folder.mkdir()
    pillow_heif.register_heif_opener()
    for kind in ("png", "heic", "jpg"):
        _write_photos(folder / f"{kind}-small", f".{kind}", _SMALL_PHOTO, 1)
        _write_photos(folder / f"{kind}-large", f".{kind}", _LARGE_PHOTO, 8)
    _write_video(folder / "small.mp4", (640, 360), 4)
    _write_video(folder / "large.mp4", (1920, 1080), 60)
    for photos in (16, 200):
        _write_dataset(folder / f"set-{photos}", photos)
    _write_dataset(folder / "set-5000", 5000, with_files=False)
    for count in (3, 200):
        names = [f"Model {number} = lamp with {number} bulbs\n" for number in range(count)]
        (folder / f"names-{count}.txt").write_text("".join(names))
