"""Time whole commands, from start to exit, with their peak memory: one photo, the help, and folders of JPEGs.

It also times a warm `model.caption`. With --baseline, another version of capkit takes turns with this one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from PIL import Image

from capkit.config import SAMPLE_PHOTO

CAPKIT = [sys.executable, "-m", "capkit"]
COCO_SIZE = (640, 480)
LARGE_SIZE = (4000, 3000)
_DISTINCT_PHOTOS = 16
_BATCH_PRINTING_SECONDS = 0.005
_WARM_CALLS = """
import sys, capkit
model = capkit.load(*sys.argv[2:])
for _ in range(3):
    model.caption(sys.argv[1])
for _ in range(16):
    print(model.caption(sys.argv[1]).text, flush=True)
"""

Versions = dict[str, dict[str, str]]  # the environment of each


class Run(NamedTuple):
    """What one run of a command took."""

    seconds: float
    peak_megabytes: float
    line_times: list[float]  # the seconds from its start to each line of its output


def run_command(command: list[str], environment: dict[str, str] | None = None) -> Run:
    """Run a command, which must succeed."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout
        line_times = [time.perf_counter() - start for _ in child.stdout]
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, line_times)


def write_folder(folder: Path, count: int, size: tuple[int, int] = COCO_SIZE) -> None:
    """Fill a folder with JPEGs. Most are links to the first few, since each is decoded anew either way."""
    with Image.open(SAMPLE_PHOTO) as sample:
        for index in range(count):
            file = folder / f"{index:06}.jpg"
            if index < _DISTINCT_PHOTOS:
                sample.rotate(20 * index).resize(size).save(file, quality=92)
            else:
                file.hardlink_to(folder / f"{index % _DISTINCT_PHOTOS:06}.jpg")


def environment_of(source: Path) -> dict[str, str]:
    """Return the environment in which Python runs the capkit in a source tree, with bytecode, as an install has."""
    folders = (source, source / "kernels", source / "export")
    import_paths = [*(str(folder.resolve()) for folder in folders), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_paths))}
    environment["PYTHONSAFEPATH"] = "1"  # the current folder may hold another version
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def run_in_turns(command: list[str], versions: Versions, repeats: int) -> dict[str, list[Run]]:
    """Run a command with each version in turn, so that a change in the machine's speed falls on all alike."""
    runs: dict[str, list[Run]] = {version: [] for version in versions}
    for _ in range(repeats):
        for version, environment in versions.items():
            runs[version].append(run_command(command, environment))
    return runs


def command_metrics(runs: list[Run]) -> dict[str, float]:
    return {
        "seconds": median(run.seconds for run in runs),
        "peak_mb": round(median(run.peak_megabytes for run in runs)),
    }


def folder_metrics(runs: list[Run]) -> dict[str, float]:
    """Add the rates of captioning a folder. It counts as warm after the first fifth."""
    line_times = sorted(runs)[len(runs) // 2].line_times
    warm_start = line_times[len(line_times) // 5]
    metrics = command_metrics(runs)
    metrics["first_line_seconds"] = line_times[0]
    metrics["per_second"] = len(line_times) / metrics["seconds"]
    # A batch's lines come together, so the count begins after the batch that ended at `warm_start`.
    later_times = [line_time for line_time in line_times if line_time > warm_start + _BATCH_PRINTING_SECONDS]
    if later_times:
        metrics["per_second_once_warm"] = len(later_times) / (later_times[-1] - warm_start)
    return metrics


def warm_call_metrics(runs: list[Run]) -> dict[str, float]:
    """Return the median time from one line of `_WARM_CALLS` to the next."""
    return {"seconds": median(end - start for run in runs for start, end in pairwise(run.line_times))}


def report(name: str, runs: dict[str, list[Run]], summarise: Callable[[list[Run]], dict[str, float]]) -> None:
    """Print a line of JSON for each version, and with a baseline, how many times as fast this one is."""
    metrics = {version: summarise(version_runs) for version, version_runs in runs.items()}
    if "baseline" in metrics:
        metrics["this"]["times_as_fast"] = metrics["baseline"]["seconds"] / metrics["this"]["seconds"]
    for version, values in metrics.items():
        rounded = {key: round(value, 3) for key, value in values.items()}
        print(json.dumps({"command": name, "version": version} | rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default each version's bundled one")
    parser.add_argument("--baseline", type=Path, help="the source tree of another capkit, to run in turn with this")
    parser.add_argument("--folders", type=int, nargs="*", default=[1000, 10_000], help="how many photos in each")
    parser.add_argument("--size", type=int, nargs=2, default=COCO_SIZE, help="the photos' width and height")
    parser.add_argument("--large", type=int, metavar="COUNT", help="also a folder of so many 12-megapixel photos")
    parser.add_argument("--photos", type=Path, help="also a folder of your own photos")
    parser.add_argument("--runs", type=int, default=7, help="of each short command")
    parser.add_argument("--folder-runs", type=int, default=1)
    arguments = parser.parse_args()

    versions = {"this": environment_of(Path(__file__).parents[1])}
    if arguments.baseline:
        versions["baseline"] = environment_of(arguments.baseline)
    model = [arguments.model] if arguments.model else []
    caption = [*CAPKIT, "caption", *(f"--model={folder}" for folder in model)]
    one_photo = [*caption, str(SAMPLE_PHOTO)]

    # With an empty CAPKIT_CACHE this is the very first run. Otherwise it only warms the disk's cache.
    report("first run", run_in_turns(one_photo, versions, 1), command_metrics)
    import_torch = [sys.executable, "-c", "import torch"]
    report("import torch", run_in_turns(import_torch, {"this": versions["this"]}, arguments.runs), command_metrics)
    report("capkit --help", run_in_turns([*CAPKIT, "--help"], versions, arguments.runs), command_metrics)
    report("one photo", run_in_turns(one_photo, versions, arguments.runs), command_metrics)
    warm_calls = [sys.executable, "-c", _WARM_CALLS, str(SAMPLE_PHOTO), *model]
    report("model.caption, warm", run_in_turns(warm_calls, versions, min(2, arguments.runs)), warm_call_metrics)

    folders = [(count, tuple(arguments.size)) for count in arguments.folders]
    if arguments.large:
        folders.append((arguments.large, LARGE_SIZE))
    for count, size in folders:
        with tempfile.TemporaryDirectory() as folder:
            write_folder(Path(folder), count, size)
            runs = run_in_turns([*caption, folder], versions, arguments.folder_runs)
        report(f"{count} JPEGs of {size[0]} x {size[1]}", runs, folder_metrics)
    if arguments.photos:
        runs = run_in_turns([*caption, str(arguments.photos)], versions, arguments.folder_runs)
        report(str(arguments.photos), runs, folder_metrics)


if __name__ == "__main__":
    main()
