"""Time each feature as a whole command, from start to exit, on a small and a large input.

Each case starts without its outputs, and with the graphs that it needs in the cache: where it lacks them, its first run
is not counted. `first-run` alone starts from an empty cache, though with the extractor's weights already downloaded.
"""

import argparse
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from capkit.config import BUNDLED_MODEL, read_config
from capkit.utils.cache import cache_folder
from capkit.utils.files import atomic, remove

_OUT = "out"  # the folder that the cases write into
_LOAD = "import sys, capkit; model = capkit.load(); [model.caption(photo) for photo in sys.argv[1:]]"


class Case(NamedTuple):
    """One command, with paths below the inputs' folder."""

    feature: str
    input: str
    command: str  # the arguments of `capkit`, or after "python", those of Python


# The runs are paused. One that ended would fail, since generated captions have nothing to teach.
_FROM_STORE = "--features store.h5 --out out/run"
_SCST = f"{_FROM_STORE} --from bundled --set xe.epochs=0 --set scst.epochs=3"
CASES = [
    Case("png", "1 of 640 x 480", "caption png-small"),
    Case("png", "8 of 12 megapixels", "caption png-large"),
    Case("heic", "1 of 640 x 480", "caption heic-small"),
    Case("heic", "8 of 12 megapixels", "caption heic-large"),
    Case("video", "4 s of 360p", "caption small.mp4"),
    Case("video", "60 s of 1080p", "caption large.mp4"),
    Case("attention", "640 x 480", "caption jpg-small/0.jpg --attention out/attention.png"),
    Case("attention", "12 megapixels", "caption jpg-large/0.jpg --attention out/attention.png"),
    Case("names", "3 names, 1 photo", "caption jpg-small --names names-3.txt"),
    Case("names", "200 names, 200 photos", "caption set-200 --names names-200.txt"),
    Case("controls", "16 photos, with a ban and a length", "caption set-16 --ban cat --max-words 6"),
    Case("controls", "16 photos, 3 alternatives", "caption set-16 --alternatives 3 --format jsonl"),
    Case("update", "1 unchanged photo", "caption jpg-small --out small.csv --update"),
    Case("update", "200 unchanged photos", "caption set-200 --out large.csv --update"),
    Case("xmp", "1 photo", "caption jpg-small --xmp"),
    Case("xmp", "200 photos", "caption set-200 --xmp"),
    Case("load", "1 call", f"python -c '{_LOAD}' set-200/0.jpg"),
    Case("load", "50 calls", f"python -c '{_LOAD}' " + " ".join(f"set-200/{index}.jpg" for index in range(50))),
    Case("extract", "16 photos", "extract set-16 --out out/store.h5 --extractor {extractor}"),
    Case("extract", "200 photos", "extract set-200 --out out/store.h5 --extractor {extractor}"),
    Case("xe", "10 steps of fine-tuning, on 16 photos", "train set-16 --out out/run --max-steps 10"),
    Case("xe", "12 steps of `small`, on 200 photos", f"train set-200 {_FROM_STORE} --preset small --max-steps 12"),
    Case("scst", "1 step, on 16 photos", f"train set-16 {_SCST} --max-steps 1"),
    Case("scst", "6 steps, on 200 photos", f"train set-200 {_SCST} --max-steps 6"),
    Case("eval", "16 photos", "eval set-16 --split all"),
    Case("eval", "200 photos' features, without METEOR", "eval set-200 --split all --features store.h5 --no-meteor"),
    Case("eval", "5,000 results", "eval set-5000 --split all --results set-5000.json"),
    Case("export", "int8, after captioning", "export --out out/export --precision int8"),
    Case("export", "by default, after captioning", "export --out out/export"),
    Case("detr", "16 photos", "extract set-16 --out out/store.h5 --extractor detr"),
    Case("detr", "200 photos", "extract set-200 --out out/store.h5 --extractor detr"),
    Case("first-run", "1 photo", "caption jpg-small"),
]
_FEATURES = list(dict.fromkeys(case.feature for case in CASES))
_SLOW_FEATURES = ("detr", "first-run")  # each takes minutes, and is timed only when it is named


def _run(command: str, inputs: Path, cache: Path) -> dict[str, float]:
    """Run a case's command, which must succeed, and return its wall time, CPU time and peak memory."""
    extractor = read_config(BUNDLED_MODEL).extractor
    assert extractor
    words = shlex.split(command.replace("{extractor}", extractor.name))
    arguments = words[1:] if words[0] == "python" else ["-m", "capkit", *words]
    environment = {name: value for name, value in os.environ.items() if name != "CAPKIT_MODEL"}
    environment["CAPKIT_CACHE"] = str(cache)
    remove(inputs / _OUT)
    (inputs / _OUT).mkdir()
    for side_car in inputs.glob("*/*.xmp"):
        side_car.unlink()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *arguments], cwd=inputs, env=environment, stdout=log, stderr=log)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if child.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return {
        "seconds": round(seconds, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def _cache_entries(cache: Path) -> set[Path]:
    return set(cache.glob("*/*"))


def time_case(case: Case, inputs: Path) -> dict[str, float]:
    """Return a case's metrics. If it had to add to the cache, they are those of a second run."""
    if case.feature == "first-run":
        with tempfile.TemporaryDirectory() as empty_cache:
            return _run(case.command, inputs, Path(empty_cache))
    cache = cache_folder().absolute()
    if "store.h5" in case.command.split() and not (inputs / "store.h5").exists():
        _run("extract set-200 --out store.h5 --extractor {extractor}", inputs, cache)
    if case.feature == "update":
        _run(case.command, inputs, cache)
    if case.feature == "export":
        _run("caption jpg-small", inputs, cache)
    entries_before = _cache_entries(cache)
    metrics = _run(case.command, inputs, cache)
    if _cache_entries(cache) - entries_before:
        return _run(case.command, inputs, cache)
    return metrics


def _write_inputs(inputs: Path) -> None:
    from benchmarks.wide_inputs import write_inputs

    with atomic(inputs) as temporary:
        write_inputs(temporary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"of {', '.join(_FEATURES)}. By default all but the last two")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the inputs for the next run")
    arguments = parser.parse_args()
    features = arguments.features or [feature for feature in _FEATURES if feature not in _SLOW_FEATURES]
    if not set(features) <= set(_FEATURES):
        parser.error(f"choose from {', '.join(_FEATURES)}")

    with tempfile.TemporaryDirectory() as temporary:
        inputs = Path(arguments.keep or temporary).absolute() / "capkit-wide-inputs"
        if not inputs.exists():
            # Another process writes them, since a child's peak memory starts from that of its parent.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                new_process.submit(_write_inputs, inputs).result()
        for case in CASES:
            if case.feature in features:
                print(json.dumps({"feature": case.feature, "input": case.input} | time_case(case, inputs)), flush=True)


if __name__ == "__main__":
    main()
