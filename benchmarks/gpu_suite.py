"""Run the GPU tests and benchmarks from source, within a time limit. A part that fails costs only itself.

The tests run side by side. Then each runtime is timed alone, in a process of its own, the speed targets first.
Each part writes to its own files in `--out`. As it ends, its outcome and timings are printed, and added to
summary.jsonl there. A part whose tool is missing is skipped. Without a GPU, the CPU's parts are rehearsed.

It needs no network: the extractor has seeded random weights, and `--wheels` supplies any missing small packages.
"""

import argparse
import importlib.machinery
import importlib.metadata
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
_SETUP_PARTS = ("wheels", "model")  # these run whatever `--only` says
_TEST_SECONDS = 170
_THREADS_SIDE_BY_SIDE = 2
_SECONDS_TO_STOP = 3
_OUR_KERNELS = "^[a-z_]+_kernel$"  # some of cuBLAS's have "_kernel" inside their names
_LAST_LINES = 6
_LINE_LENGTH = 200


@dataclass(frozen=True)
class Part:
    """One process of the suite."""

    name: str
    command: Sequence[str]
    seconds: float  # its time limit, in a suite of the default length
    needs: Sequence[str] = ()  # programs, Python modules or distributions; "a|b" means either
    is_timed: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a part ended."""

    name: str
    status: str  # passed, failed, ran out of time, not started, or skipped
    seconds: float = 0
    detail: str = ""
    results: list[dict[str, Any]] = field(default_factory=list)  # the rows of a `capkit bench --json` report
    last_lines: list[str] = field(default_factory=list)  # of what it printed, if it did not pass


def _python(arguments: str, *paths: Path) -> list[str]:
    """Return a command for this Python. Paths come last, and may hold spaces."""
    return [sys.executable, *arguments.split(), *map(str, paths)]


def _pytest(files: str, selection: str = "", workers: int = 0) -> list[str]:
    """Return a pytest command. The time goes into compiling kernels, which `workers` share out."""
    options = f"-v --tb=short --durations=5 -p no:cacheprovider -n {workers}"
    return [*_python(f"-m pytest {options} {files}"), "-m", "", "-k", selection]


def checking_parts() -> list[Part]:
    """Return the parts that check results. They may share the GPU."""
    selections = {
        "test-dlgm": _pytest("tests/kernels/test_dlgm.py tests/kernels/test_lcpm.py", workers=2),
        "test-plugins": _pytest("tests/gpu/test_plugins.py"),
        "test-projection": _pytest("tests/kernels/test_projection.py tests/kernels/test_probe.py"),
        "test-attention": _pytest("tests/kernels/test_attention.py"),
        "test-selection": _pytest("tests/kernels/test_selection.py"),
        "test-encoder": _pytest("tests/kernels/test_fused_encoder.py tests/kernels/test_merging.py"),
        "test-step": _pytest("tests/kernels/test_fused_step.py tests/kernels/test_fused_runtime.py"),
        "test-fused": _pytest("tests/gpu/test_runtimes.py", "fused", workers=5),
        "test-exports": _pytest("tests/gpu/test_runtimes.py", "not fused"),
        "test-training": _pytest("tests/gpu/test_training.py"),
    }
    parts = [Part(name, command, _TEST_SECONDS) for name, command in selections.items()]
    # An H100 runs these kernels' matmuls with instructions that an A100 lacks, unless Triton is told not to.
    for name in ("test-projection", "test-encoder"):
        command = ["env", "DISABLE_MMA_V3=1", *selections[name]]
        parts.append(Part(f"{name}-as-a100", command, _TEST_SECONDS, needs=("nvidia-smi",)))
    # On an H100, racecheck itself crashes in cuBLAS's matmuls, so it gets the workloads that have none.
    for tool, workloads in {"memcheck": "", "racecheck": "few or plugins"}.items():
        # torch's allocator would hide an overrun inside its own large blocks.
        sanitizer = f"env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} --error-exitcode 1"
        tests = _pytest("tests/gpu/test_workloads.py", workloads)
        # Libraries make CUDA calls that they expect to fail, which would otherwise count as errors.
        command = [*sanitizer.split(), "--report-api-errors", "no", "--kernel-name", f"regex={_OUR_KERNELS}", *tests]
        parts.append(Part(tool, command, _TEST_SECONDS, needs=("nvidia-smi", "compute-sanitizer")))
    parts.append(Part("rtx", _python("-m benchmarks.rtx_trial"), 60, needs=("nvidia-smi", "tensorrt_rtx")))
    return parts


def timed_parts(model: Path, on_gpu: bool) -> list[Part]:
    """Return the parts that need the GPU to themselves, the most important first."""
    gpu = ("nvidia-smi",)
    seconds = 1 if on_gpu else 0
    latency = f"-m capkit bench latency --json --seconds {seconds}"
    paper_size = f"{latency} --preset lregt --precision {'fp16' if on_gpu else 'fp32'}"
    photos = 20_000 if on_gpu else 20
    table = [
        ("fused", _python(f"{paper_size} --runtime fused --batch 1"), 90, gpu),
        ("fused-256", _python(f"{paper_size} --runtime fused --batch 256"), 60, gpu),
        ("bundled", _python(f"{latency} --runtime {'fused' if on_gpu else 'onnx'} --model", model), 90, ()),
        ("compile", _python("-m benchmarks.rivals --only-compile --batch 1 --seconds 1 --json"), 150, gpu),
        ("torch", _python(f"{paper_size} --runtime torch"), 60, ()),
        ("kernels", _python("-m benchmarks.kernels"), 40, gpu),
        ("training", _python(f"-m capkit bench train --json --preset {'lregt' if on_gpu else 'small'}"), 90, ()),
        ("profile", _python("-m benchmarks.kernels --profile 1 256"), 40, gpu),
        ("onnx", _python(f"{paper_size} --runtime onnx"), 150, ("onnxruntime-gpu",) if on_gpu else ()),
        ("trt", _python(f"{paper_size} --runtime trt"), 240, (*gpu, "tensorrt|tensorrt_rtx")),
        ("folder", _python(f"-m benchmarks.command --folders {photos} --runs 1 --model", model), 120, ()),
    ]
    return [Part(name, command, limit, needs, is_timed=True) for name, command, limit, needs in table]


def compare_with_targets(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yield a line for each speed target. They are for an H100 in fp16."""
    rows = {(outcome.name, row["stage"]): row for outcome in outcomes for row in outcome.results}

    def measured(part: str, stage: str, key: str = "p50_ms") -> float:
        return rows[part, stage][key] if (part, stage) in rows else float("nan")

    latency = measured("fused", "captioner")
    throughput = measured("fused-256", "captioner", "per_second")
    targets = [
        ("Paper size, batch 1, ms", latency, "at most", 1.0),
        ("Times as fast as torch.compile", measured("compile", "captioner") / latency, "at least", 2),
        ("Paper size, batch 256, captions a second", throughput, "at least", 40_000),
        ("The bundled model from one JPEG, ms", measured("bundled", "total"), "at most", 2.5),
    ]
    for title, value, bound, target in targets:
        if math.isnan(value):
            yield f"{title}: not measured"
            continue
        is_met = value <= target if bound == "at most" else value >= target
        yield f"{title}: {value:,.2f} ({bound} {target:,}: {'met' if is_met else 'missed'})"


class Suite:
    """Runs parts until its deadline, and reports each one as it ends."""

    def __init__(self, out: Path, work: Path, seconds: float, stretch: float = 1, paths: Sequence[Path] = ()) -> None:
        """`stretch` multiplies every part's own time limit. `paths` are more folders to import from."""
        self.outcomes: list[Outcome] = []
        self._out = out
        self._work = work
        self._deadline = time.monotonic() + seconds
        self._stretch = stretch
        self._import_paths = [str(path) for path in (ROOT, ROOT / "kernels", ROOT / "export", *paths)]
        self._summary = out / "summary.jsonl"
        out.mkdir(parents=True, exist_ok=True)
        self._summary.write_text("")

    def run_together(self, parts: Sequence[Part]) -> None:
        """Run these parts side by side, and wait for them all."""
        with ThreadPoolExecutor(max(1, len(parts))) as pool:
            for future in as_completed([pool.submit(self._run, part) for part in parts]):
                self._report(future.result())

    @property
    def exit_status(self) -> int:
        """0 only if every part passed or was skipped for a missing tool."""
        return 0 if all(outcome.status in ("passed", "skipped") for outcome in self.outcomes) else 1

    def _is_installed(self, need: str) -> bool:
        importlib.invalidate_caches()  # the wheels are installed while the suite runs
        paths = [*self._import_paths, *sys.path]
        for name in need.split("|"):
            module = importlib.machinery.PathFinder.find_spec(name, paths)
            distributions = list(importlib.metadata.distributions(name=name, path=paths))
            if shutil.which(name) or module or distributions:
                return True
        return False

    def _environment(self, part: Part) -> dict[str, str]:
        # Kernels and engines that were chosen on a shared GPU must not serve the timed parts.
        cache = self._work / ("cache" if part.is_timed else "shared-gpu-cache")
        import_paths = [*self._import_paths, os.environ.get("PYTHONPATH", "")]
        own = {
            "CAPKIT_CACHE": str(cache),
            "TRITON_CACHE_DIR": str(self._work / "triton"),  # so the timed parts reuse what the tests compiled
            "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
            "PYTHONUNBUFFERED": "1",
        }
        if not part.is_timed:  # or each would start a thread for every core
            own["OMP_NUM_THREADS"] = str(_THREADS_SIDE_BY_SIDE)
        return os.environ | own

    def _run(self, part: Part) -> Outcome:
        missing = [need for need in part.needs if not self._is_installed(need)]
        if missing:
            return Outcome(part.name, "skipped", detail=f"needs {', '.join(missing)}")
        start = time.monotonic()
        if start >= self._deadline:
            return Outcome(part.name, "not started", detail=f"no time was left; run again with --only {part.name}")
        output_file = self._out / f"{part.name}.out"
        error_file = self._out / f"{part.name}.err"
        with output_file.open("w") as output, error_file.open("w") as errors:
            try:
                child = subprocess.Popen(
                    part.command,
                    stdout=output,
                    stderr=errors,
                    cwd=ROOT,
                    env=self._environment(part),
                    start_new_session=True,
                )
            except OSError as error:
                return Outcome(part.name, "failed", detail=str(error))
        try:
            exit_status = child.wait(min(part.seconds * self._stretch, self._deadline - start))
            status = "failed" if exit_status else "passed"
        except subprocess.TimeoutExpired:
            _stop(child)
            status = "ran out of time"
        seconds = round(time.monotonic() - start, 1)
        last_lines = [] if status == "passed" else _last_lines(output_file) + _last_lines(error_file)
        return Outcome(part.name, status, seconds, results=_read_results(output_file), last_lines=last_lines)

    def _report(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        with self._summary.open("a") as summary:
            summary.write(json.dumps(asdict(outcome)) + "\n")
        print(f"{outcome.name}: {outcome.status} ({outcome.detail or f'{outcome.seconds:.0f} s'})", flush=True)
        for row in outcome.results:
            timing = f"{row['p50_ms']} ms, {row['per_second']} a second"
            print(f"    {row['runtime']}, batch {row['batch']}, {row['stage']}: {timing}", flush=True)
        for line in outcome.last_lines:
            print(f"    | {line}", flush=True)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """End a part and all that it started. Ctrl-C comes first, so that pytest prints the failures that it has seen."""
    os.killpg(child.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _last_lines(file: Path) -> list[str]:
    """Return the end of a part's output, which names the cause of a failure, or the test that was running."""
    lines = file.read_text(errors="replace").strip().splitlines()
    return [line[:_LINE_LENGTH] for line in lines[-_LAST_LINES:]]


def _read_results(output_file: Path) -> list[dict[str, Any]]:
    """Return the rows of a benchmark's JSON report, or none if the part printed something else."""
    try:
        return list(json.loads(output_file.read_bytes())["results"])
    except (ValueError, KeyError, TypeError):
        return []


def plan(options: argparse.Namespace, work: Path) -> list[list[Part]]:
    """Return the suite as groups of parts, in order. The parts of a group run side by side."""
    groups = []
    if options.wheels:
        wheels = [wheel.resolve() for wheel in options.wheels.glob("*.whl")]
        install = _python("-m pip install --no-index --no-deps --target", work / "packages", *wheels)
        groups.append([Part("wheels", install, 60)])
    write_model = _python("-m benchmarks.offline_model", work / "model")
    untimed = [Part("model", write_model, _TEST_SECONDS), *checking_parts()]
    if options.store:
        command = _python("-m benchmarks.stored_captions", options.store.resolve(), options.out.resolve())
        untimed.append(Part("captions", command, _TEST_SECONDS))
    groups.append(untimed)
    groups += [[part] for part in timed_parts(work / "model", on_gpu=bool(shutil.which("nvidia-smi")))]
    return groups


def main(arguments: Sequence[str] | None = None) -> int:
    default_minutes = 9.5
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, and of unpacked packages, for this run only")
    parser.add_argument("--store", type=Path, help="SigLIP features to caption with the bundled model, for scoring")
    parser.add_argument("--minutes", type=float, default=default_minutes, help="more also gives each part longer")
    parser.add_argument("--only", nargs="+", help="the parts to run")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        groups = plan(options, work)
        names = [part.name for group in groups for part in group]
        unknown = set(options.only or ()) - set(names)
        if unknown:
            parser.error(f"there is no part named {', '.join(sorted(unknown))}. Choose from: {', '.join(names)}")
        chosen = [*_SETUP_PARTS, *(options.only or names)]
        paths = [work / "packages", options.wheels.resolve()] if options.wheels else []
        stretch = max(1, options.minutes / default_minutes)
        suite = Suite(options.out, work, 60 * options.minutes, stretch, paths)
        for group in groups:
            suite.run_together([part for part in group if part.name in chosen])
    print("\nThe targets are for an H100.", *compare_with_targets(suite.outcomes), sep="\n")
    return suite.exit_status


if __name__ == "__main__":
    sys.exit(main())
