"""METEOR and SPICE, from the jars that pycocoevalcap ships.

Its own wrappers wait for ever on a stalled Java, follow the user's locale, and write into their install folder.
"""

import json
import logging
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from capkit.errors import UnavailableError
from capkit.metrics.metric import Metric
from capkit.metrics.paraphrases import write_usable_paraphrases
from capkit.utils.cache import cache_folder

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 90.0  # for one answer. METEOR's first comes only after it has read its paraphrases.
SPICE_SECONDS_PER_PHOTO = 2.0
_JAVA_OPTIONS = (
    *("-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"),
    "-XX:-UsePerfData",  # or Java leaves a folder of its own among the system's temporary files
)
_METEOR_JAVA_OPTIONS = ("-Xmx2G", "-XX:TieredStopAtLevel=1")  # Java's optimising compiler would cost more than it saves
_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
_NEWEST_JAVA_FOR_SPICE = 14  # it writes its results through Nashorn, which 15 removed

# METEOR 1.5's parameters for English, and the columns of the counts that it gives for a caption. Each pair of columns
# is for the caption and then the reference.
_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym and paraphrase
_LENGTHS = slice(0, 2)
_FUNCTION_WORDS = slice(2, 4)
_MATCHES = slice(4, 20)  # for each matcher, a pair for content words and a pair for function words
_CHUNKS = 20
_MATCHED_WORDS = slice(21, 23)
_METEOR_ANSWER = re.compile(r"\d+\.\d+(?: \d+\.\d+){22}")


def _jars_folder() -> Path:
    import pycocoevalcap  # here, so that training runs without this large package

    return Path(pycocoevalcap.__path__[0])


class _JavaProcess:
    """A running `java`, whose output is read on a thread so that waiting for it can time out."""

    def __init__(self, metric: str, child: "subprocess.Popen[str]", error_file: Path) -> None:
        self.metric = metric
        self.child = child
        self._error_file = error_file
        self._lines: queue.Queue[str | None] = queue.Queue()  # None marks the end
        threading.Thread(target=self._read_lines, daemon=True).start()

    def _read_lines(self) -> None:
        with suppress(OSError, ValueError):
            for line in self.child.stdout or ():
                self._lines.put(line.strip())
        self._lines.put(None)

    def error_output(self) -> str:
        return self._error_file.read_text(errors="replace")

    def failure(self, what_happened: str) -> UnavailableError:
        """Return an error that ends with Java's own last words."""
        last_lines = " ".join(self.error_output().strip().splitlines()[-3:])
        return UnavailableError(f"{self.metric} failed: java {what_happened}. {last_lines[-400:]}".strip())

    def send(self, text: str) -> None:
        """Write to standard input on a thread, since a stalled Java would block that too."""

        def write() -> None:
            with suppress(OSError, ValueError):
                print(text, file=self.child.stdin, flush=True)

        threading.Thread(target=write, daemon=True).start()

    def next_line(self) -> str:
        try:
            line = self._lines.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            raise self.failure(f"gave no answer for {PATIENCE_SECONDS:.0f} seconds") from None
        if line is None:
            raise self.failure("ended early")
        return line


def _kill(child: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    if child.stdin:
        with suppress(OSError):
            child.stdin.close()


@contextmanager
def _run_java(metric: str, *arguments: object) -> Iterator[_JavaProcess]:
    """Start `java` in a temporary folder, and kill it when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        error_file = Path(folder, "errors")
        with error_file.open("w") as stderr:
            child = subprocess.Popen(
                ["java", *_JAVA_OPTIONS, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=folder,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # `java` may be a script, whose children must end with it
            )
        try:
            yield _JavaProcess(metric, child, error_file)
        finally:
            _kill(child)


def _require_on_path(metric: str) -> None:
    if not shutil.which("java"):
        raise UnavailableError(f"{metric} needs Java. Install a runtime, and put `java` on the PATH.")


def _java_version(metric: str) -> int:
    with _run_java(metric, "-version") as process:
        with suppress(subprocess.TimeoutExpired):
            process.child.wait(PATIENCE_SECONDS)
        match = re.search(r'version "(?:1\.)?(\d+)', process.error_output())
    if not match:  # as with the stub that macOS ships
        raise UnavailableError(f"{metric} needs Java, and `java -version` fails here. Install a runtime.")
    return int(match[1])


def _corenlp_folder() -> Path:
    return cache_folder().absolute() / "corenlp"


def require(metric: str) -> None:
    """Start Java, and raise with the fix unless METEOR or SPICE can run on it."""
    _require_on_path(metric)
    version = _java_version(metric)
    if metric != "SPICE":
        return
    needs = []
    if version > _NEWEST_JAVA_FOR_SPICE:
        needs.append(f"Java 8 to {_NEWEST_JAVA_FOR_SPICE} first on the PATH (this is {version})")
    if not all((_corenlp_folder() / jar).is_file() for jar in _CORENLP_JARS):
        jars = " and ".join(_CORENLP_JARS)
        needs.append(f"{jars} in {_corenlp_folder()}, from Stanford's stanford-corenlp-full-2015-12-09.zip")
    if needs:
        raise UnavailableError(f"SPICE needs {'; and '.join(needs)}.")


def choose_metrics(meteor: bool, spice: bool) -> tuple[list[str], dict[str, str]]:
    """Return the Java metrics to run, and the reason for each that is skipped. Call it before any long work.

    METEOR is on by default, so it is skipped where there is no Java. SPICE was asked for by name, so it is required.
    """
    chosen = []
    skipped = {}
    if meteor:
        try:
            _require_on_path("METEOR")
            chosen.append("METEOR")
        except UnavailableError as error:
            log.warning("Skipping METEOR. %s", error)
            skipped["METEOR"] = str(error)
    if spice:
        require("SPICE")
        chosen.append("SPICE")
    return chosen, skipped


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, where a denominator is 0 only if its numerator is, and the result then is 0."""
    return numerator / np.where(denominator > 0, denominator, 1)


def _meteor_formula(totals: np.ndarray) -> np.ndarray:
    """Compute METEOR from summed counts [..., 23], as its own EVAL command does."""
    function_words = totals[..., _FUNCTION_WORDS]
    weighted_lengths = _DELTA * (totals[..., _LENGTHS] - function_words) + (1 - _DELTA) * function_words
    matches = totals[..., _MATCHES].reshape(*totals.shape[:-1], 4, 2, 2)  # matcher, kind of word, side
    weighted_matches = np.einsum("...mks,m,k->...s", matches, _MATCHER_WEIGHTS, [_DELTA, 1 - _DELTA])
    precision, recall = np.moveaxis(_divide(weighted_matches, weighted_lengths), -1, 0)
    harmonic_mean = _divide(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    fragmentation = _divide(totals[..., _CHUNKS], totals[..., _MATCHED_WORDS].mean(axis=-1))
    return harmonic_mean * (1 - _GAMMA * fragmentation**_BETA)


@contextmanager
def _paraphrases_for(texts: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary table of the paraphrases that these texts could use."""
    table = _jars_folder() / "meteor" / "data" / "paraphrase-en.gz"
    with tempfile.TemporaryDirectory() as folder:
        usable = Path(folder, table.name)
        try:
            write_usable_paraphrases(table, texts, usable)
        except (OSError, EOFError, zlib.error) as error:
            raise UnavailableError(f"METEOR failed: cannot copy paraphrases from {table} ({error}).") from None
        yield usable


def meteor(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """Return METEOR 1.5 for tokenized captions. Java aligns each with its references, and returns the counts."""
    requests = []
    texts = []
    for caption, group in zip(captions, references, strict=True):
        fields = [text.replace("|||", "") for text in (*group, caption)]
        requests.append(" ||| ".join(["SCORE", *fields]))
        texts += fields

    folder = _jars_folder() / "meteor"
    program = [*_METEOR_JAVA_OPTIONS, "-jar", folder / "meteor-1.5.jar", "-", "-", "-stdio", "-l", "en", "-norm"]
    rows = []
    with _paraphrases_for(texts) as paraphrases, _run_java("METEOR", *program, "-a", paraphrases) as process:
        process.send("\n".join(requests))
        for _ in requests:
            line = process.next_line()
            if not _METEOR_ANSWER.fullmatch(line):
                raise process.failure(f"printed {line[:80]!r} where its counts belong")
            rows.append(line.split())

    counts = np.array(rows, float)
    # A caption that matches its reference whole, in one chunk, has no penalty and adds no chunk to the total.
    matches_whole = (counts[:, _MATCHED_WORDS] == counts[:, _LENGTHS]).all(axis=1) & (counts[:, _CHUNKS] == 1)
    counts[matches_whole, _CHUNKS] = 0
    return Metric(counts, _meteor_formula)


def spice(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Metric:
    """Return SPICE for tokenized captions."""
    jars = [_jars_folder() / "spice" / "spice-1.0.jar", *(_corenlp_folder() / jar for jar in _CORENLP_JARS)]
    program = ["-Xmx8G", "-cp", os.pathsep.join(map(str, jars)), "edu.anu.spice.SpiceScorer"]
    items = [{"image_id": index, "test": text, "refs": references[index]} for index, text in enumerate(captions)]
    with tempfile.TemporaryDirectory() as folder:
        input_file = Path(folder, "in.json")
        output_file = Path(folder, "out.json")
        input_file.write_text(json.dumps(items))
        options = [input_file, "-cache", folder, "-out", output_file, "-subset", "-silent"]
        with _run_java("SPICE", *program, *options) as process:
            try:
                status = process.child.wait(PATIENCE_SECONDS + SPICE_SECONDS_PER_PHOTO * len(items))
            except subprocess.TimeoutExpired:
                raise process.failure("did not end in time") from None
            if status != 0:
                raise process.failure("crashed")
            try:
                by_id = {item["image_id"]: item["scores"]["All"]["f"] for item in json.loads(output_file.read_bytes())}
                per_photo = [float(by_id[index]) for index in range(len(items))]
            except (OSError, ValueError, KeyError, TypeError):
                raise process.failure("wrote no scores") from None
    return Metric.mean_of(np.array(per_photo))


SCORERS = {"METEOR": meteor, "SPICE": spice}
