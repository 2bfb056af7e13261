"""One beam search on any runtime: the host's loop over the steps, and the beams that it leaves."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from capkit.config import ModelConfig, Precision
from capkit.decoding.controls import Controls, neutral_controls, stack_controls
from capkit.text.vocabulary import END, IMPOSSIBLE

_BEAM_BUFFERS = ("tokens", "word_log_probs", "scores")


class Searcher(Protocol):
    """What a search needs of a runtime. `capkit.runtime.interface.Runtime` describes each part."""

    name: ClassVar[str]
    batch: int
    device: str
    precision: Precision

    def read_pooled(self) -> np.ndarray: ...
    def encode(self) -> None: ...
    def step(self, controls: Controls[np.ndarray] | None = None) -> None: ...
    def finished(self) -> np.ndarray: ...
    def retire(self, is_done: np.ndarray) -> None: ...
    def read(self, *names: str) -> list[np.ndarray]: ...


class Beam(NamedTuple):
    """The tokens of one beam that has ended, without the end token."""

    ids: list[int]
    log_probs: list[float]  # one for each of `ids`
    end_log_prob: float


def best_has_ended(finished: np.ndarray) -> np.ndarray:
    """Return which photos' best beams have ended. Scores only fall, so no other beam can pass those."""
    return finished[:, 0]


def run_search(
    runtime: Searcher,
    max_length: int,
    is_done: Callable[[np.ndarray], np.ndarray] = best_has_ended,
    forced: bool = False,
    controls: Controls[np.ndarray] | None = None,
) -> None:
    """Run beam search on the features that the runtime holds, until every photo is done.

    `is_done` is given which beams have ended, [batch, beam], and says which photos need no more steps, [batch]. With
    `forced` the search takes all `max_length` steps, as benchmarks do.
    """
    runtime.encode()
    for position in range(max_length):
        runtime.step(controls if position == 0 else None)
        if forced:
            continue
        done = is_done(runtime.finished())
        if done.all():
            return
        if done.any():
            runtime.retire(done)


def _beams_of(arrays: list[np.ndarray], row: int, all_beams: bool) -> list[Beam]:
    """Return one photo's beams, without any that has not ended, that took a banned word, or whose score is NaN."""
    wanted = slice(None) if all_beams else slice(1)
    beams = []
    for tokens, log_probs, score in zip(*(array[row, wanted].tolist() for array in arrays), strict=True):
        if score > IMPOSSIBLE / 2 and END in tokens:
            end = tokens.index(END)
            beams.append(Beam(tokens[:end], log_probs[:end], log_probs[end]))
    return beams


def read_beams(runtime: Searcher, all_beams: bool = False) -> list[list[Beam]]:
    """Return each photo's best beam, or all its beams, best first. One read means one wait for a GPU."""
    arrays = runtime.read(*_BEAM_BUFFERS)
    return [_beams_of(arrays, row, all_beams) for row in range(len(arrays[0]))]


class Query(NamedTuple):
    """What one photo asks of a search."""

    controls: Controls[np.ndarray] | None  # None for the neutral ones, which need no upload
    accepts: Callable[[Beam], bool] | None  # whether the best beam will do alone. If not, the others are waited for


def answer_queries(runtime: Searcher, config: ModelConfig, queries: Mapping[int, Query]) -> dict[int, list[Beam]]:
    """Run one search for the photos in these rows of the batch, and return each one's beams, best first."""
    rows = range(runtime.batch)
    steered = {row: query.controls for row, query in queries.items() if query.controls}
    controls = None
    if steered:
        neutral = neutral_controls(config)
        controls = stack_controls([steered.get(row, neutral) for row in rows])
    waiting = {row: query.accepts for row, query in queries.items()}
    answers = {}

    def collect(ended_rows: list[int]) -> None:
        arrays = runtime.read(*_BEAM_BUFFERS)
        for row in ended_rows:
            accepts = waiting.pop(row)
            answers[row] = _beams_of(arrays, row, all_beams=False)
            if accepts and answers[row] and accepts(answers[row][0]):
                continue
            answers[row] = _beams_of(arrays, row, all_beams=True)
            if accepts:
                waiting[row] = None  # the same search goes on, until the other beams have ended too

    def is_done(finished: np.ndarray) -> np.ndarray:
        flags = finished.tolist()
        ended_rows = [row for row, accepts in waiting.items() if (flags[row][0] if accepts else all(flags[row]))]
        # A CPU drops each photo that is done. A GPU cannot, and would have to wait for each read.
        if ended_rows and (runtime.device == "cpu" or len(ended_rows) == len(waiting)):
            collect(ended_rows)
        return np.array([row not in waiting for row in rows])

    run_search(runtime, config.architecture.max_length, is_done, controls=controls)
    if waiting:  # a GPU's flags come a step late
        collect(list(waiting))
    return answers
