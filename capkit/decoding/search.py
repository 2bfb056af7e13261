"""One beam search on any runtime: the `Controls` that steer it, the host's loop over the steps, and its beams."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from capkit.config import ModelConfig, Precision
from capkit.text.vocabulary import END, IMPOSSIBLE

Array = TypeVar("Array")

_BEAM_BUFFERS = ("tokens", "word_log_probs", "scores")


class Controls(NamedTuple, Generic[Array]):
    """The step's inputs that steer each photo's search, as arrays or as tensors.

    No penalty is above 0, so a beam's score still only falls, and a search may stop once its best beam has ended.
    """

    word_penalties: Array  # float32 [batch, vocab_size], added to a word's log-probability. IMPOSSIBLE bans it
    ending_penalties: Array  # float32 [batch, vocab_size]: IMPOSSIBLE for a word that may not be the last, or else 0
    prefix: Array  # int64 [batch, max_length]: the token that each position must take, or PAD where it is free
    min_length: Array  # int64 [batch], in tokens before the end token
    max_length: Array  # int64 [batch]


def neutral_controls(config: ModelConfig) -> Controls[np.ndarray]:
    """Return one photo's controls for a search that nothing steers, as the encoder outputs them, with no batch axis."""
    max_length = config.architecture.max_length
    ending_penalties = np.zeros(len(config.vocabulary), np.float32)
    ending_penalties[config.banned_ending_ids] = IMPOSSIBLE
    return Controls(
        word_penalties=np.zeros(len(config.vocabulary), np.float32),
        ending_penalties=ending_penalties,
        prefix=np.zeros(max_length, np.int64),
        min_length=np.array(1, np.int64),
        max_length=np.array(max_length - 1, np.int64),
    )


def stack_controls(rows: Sequence[Controls[np.ndarray]]) -> Controls[np.ndarray]:
    """Join photos' controls into a batch's."""
    return Controls(*(np.stack(field) for field in zip(*rows, strict=True)))


def penalise(controls: Controls[np.ndarray], ids: Sequence[int], penalty: float) -> Controls[np.ndarray]:
    """Return controls that add a penalty, which is below 0, to these words' log-probabilities."""
    word_penalties = controls.word_penalties.copy()
    word_penalties[list(ids)] += penalty
    return controls._replace(word_penalties=word_penalties)


def forbid_endings(controls: Controls[np.ndarray], ids: Sequence[int]) -> Controls[np.ndarray]:
    """Return controls under which no caption ends on one of these words."""
    ending_penalties = controls.ending_penalties.copy()
    ending_penalties[list(ids)] = IMPOSSIBLE
    return controls._replace(ending_penalties=ending_penalties)


def with_lengths(controls: Controls[np.ndarray], min_length: int, max_length: int) -> Controls[np.ndarray]:
    """Return controls with other limits on the number of tokens."""
    return controls._replace(min_length=np.array(min_length, np.int64), max_length=np.array(max_length, np.int64))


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


def _beams_of(arrays: list[np.ndarray], row: int, count: int | None) -> list[Beam]:
    """Return a photo's first beams, without any that has not ended, that took a banned word, or whose score is NaN."""
    beams = []
    for tokens, log_probs, score in zip(*(array[row, :count].tolist() for array in arrays), strict=True):
        if score > IMPOSSIBLE / 2 and END in tokens:
            end = tokens.index(END)
            beams.append(Beam(tokens[:end], log_probs[:end], log_probs[end]))
    return beams


def read_beams(runtime: Searcher, all_beams: bool = False) -> list[list[Beam]]:
    """Return each photo's best beam, or all its beams, best first. One read means one wait for a GPU."""
    arrays = runtime.read(*_BEAM_BUFFERS)
    return [_beams_of(arrays, row, None if all_beams else 1) for row in range(len(arrays[0]))]


class Query(NamedTuple):
    """What one photo asks of a search."""

    controls: Controls[np.ndarray] | None  # None for the neutral ones, which need no upload
    accepts: Callable[[Beam], bool] | None  # whether a beam will do, so that the search may stop. None waits for all


def _count_settled(has_ended: list[bool]) -> int:
    """Count the best beams that have ended, up to the first that has not. Scores only fall, so none can pass them."""
    return has_ended.index(False) if False in has_ended else len(has_ended)


def answer_queries(runtime: Searcher, config: ModelConfig, queries: Mapping[int, Query]) -> dict[int, list[Beam]]:
    """Run one search for the photos in these rows of the batch, and return each one's beams, best first."""
    rows = range(runtime.batch)
    steered = {row: query.controls for row, query in queries.items() if query.controls}
    controls = None
    if steered:
        neutral = neutral_controls(config)
        controls = stack_controls([steered.get(row, neutral) for row in rows])
    waiting = dict.fromkeys(queries, 0)  # with how many of the photo's beams have been turned down
    answers = {}

    def collect(settled: dict[int, int]) -> None:
        arrays = runtime.read(*_BEAM_BUFFERS)
        for row, count in settled.items():
            beams = _beams_of(arrays, row, count)
            accepts = queries[row].accepts
            if count == len(arrays[0][row]) or (accepts and any(map(accepts, beams))):
                answers[row] = beams
                del waiting[row]
            else:
                waiting[row] = count

    def is_done(finished: np.ndarray) -> np.ndarray:
        settled = {}
        for row, turned_down in waiting.items():
            flags = finished[row].tolist()
            count = _count_settled(flags)
            if count > turned_down and (queries[row].accepts or all(flags)):
                settled[row] = count
        # A CPU drops each photo that is done. A GPU cannot, and would have to wait for each read.
        if settled and (runtime.device == "cpu" or len(settled) == len(waiting)):
            collect(settled)
        return np.array([row not in waiting for row in rows])

    run_search(runtime, config.architecture.max_length, is_done, controls=controls)
    if waiting:  # a GPU's flags come a step late
        all_beams = read_beams(runtime, all_beams=True)
        answers |= {row: all_beams[row] for row in waiting}
    return answers
