"""Time whole commands, from start to exit, with their peak memory: one photo, the help, and folders of JPEGs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

from capkit.config import SAMPLE_PHOTO

CAPKIT = [sys.executable, "-m", "capkit"]


def _run(command: list[str]) -> tuple[float, float, list[float]]:
    """Seconds, peak megabytes, and when each line of output came."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        lines = [time.perf_counter() - start for _ in child.stdout]
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, lines


def _write_folder(folder: Path, count: int) -> None:
    """Photos of COCO's usual size. Links stand in for copies, since each is decoded anew either way."""
    with Image.open(SAMPLE_PHOTO) as sample:
        for index in range(count):
            if index < 16:
                sample.rotate(20 * index).resize((640, 480)).save(folder / f"{index:06}.jpg", quality=92)
            else:
                (folder / f"{index:06}.jpg").hardlink_to(folder / f"{index % 16:06}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--folders", type=int, nargs="*", default=[1000, 10_000], help="how many photos in each")
    parser.add_argument("--runs", type=int, default=7)
    given = parser.parse_args()
    caption = [*CAPKIT, "caption", *(["--model", given.model] if given.model else [])]
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "capkit --help": [*CAPKIT, "--help"],
        "capkit caption": [*caption, str(SAMPLE_PHOTO)],
    }
    for name, command in commands.items():
        _, *runs = (_run(command) for _ in range(given.runs + 1))  # the first fills caches
        seconds, megabytes = median(run[0] for run in runs), median(run[1] for run in runs)
        print(json.dumps({"command": name, "seconds": round(seconds, 3), "peak_mb": round(megabytes)}), flush=True)
    for count in given.folders:
        with tempfile.TemporaryDirectory() as folder:
            _write_folder(Path(folder), count)
            seconds, megabytes, lines = _run([*caption, folder])
        warm = lines[len(lines) // 5 :]
        rates = {"per_second": count / seconds, "per_second_once_warm": (len(warm) - 1) / (warm[-1] - warm[0])}
        figures = {
            "photos": len(lines),
            "seconds": seconds,
            "first_line_seconds": lines[0],
            "peak_mb": megabytes,
        } | rates
        print(json.dumps({name: round(value, 1) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
