"""Gather the photos of many requests into batches.

A photo is decoded on a pool of threads, and then waits for the model's thread. Whenever that thread is free, it takes
the photos that are ready. So batches grow with the load, and a lone photo runs at once.
"""

import io
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from capkit.api import LoadedModel, PreparedInput
from capkit.decoding.caption import Caption
from capkit.decoding.kinds import UnnameableError
from capkit.errors import CapkitError
from capkit.serve.answers import too_busy
from capkit.serve.monitoring import Metrics
from capkit.utils.prefetch import usable_cores

log = logging.getLogger(__name__)

# The longest that a batch waits for photos which have arrived but are still being decoded.
GATHER_SECONDS = 0.01
# With fewer decoding threads, a couple of huge photos would hold up all the others.
_MIN_DECODERS = 4
# The model counts as broken once it has failed this many times in a row.
_FAILURES_WHEN_BROKEN = 3


class ModelError(CapkitError):
    """The model failed on a photo that was read without trouble. It is the server's fault, and not the client's."""


Outcome = Caption | CapkitError
Prepare = Callable[[io.BytesIO], PreparedInput]  # decodes a photo, as `LoadedModel.prepare` does
_ReadyPhoto = tuple[PreparedInput, Future[Outcome]]


def _model_error(error: Exception) -> ModelError:
    """Log a failure, and return what the client is told about it."""
    log.error("Captioning failed: %s: %s", type(error).__name__, error)
    return ModelError("The server failed to caption this image. Its log says why.")


class Batcher:
    """Captions photos for any number of callers. It holds at most `max_queue` photos, those that run included."""

    def __init__(self, model: LoadedModel, max_queue: int, metrics: Metrics) -> None:
        self.model = model
        self.max_queue = max_queue
        self._metrics = metrics
        self._failures_in_a_row = 0

        self._changed = threading.Condition()  # guards the next four
        self._queued = 0  # photos that were accepted and are not finished
        self._decoding = 0  # those of them that are not decoded yet
        self._ready: deque[_ReadyPhoto] = deque()
        self._is_closed = False

        metrics.queued_photos.set_function(lambda: self._queued)
        self._decoders = ThreadPoolExecutor(max(_MIN_DECODERS, usable_cores()), thread_name_prefix="capkit-decode")
        self._model_thread = threading.Thread(target=self._run_batches, name="capkit-batches", daemon=True)
        self._model_thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._failures_in_a_row < _FAILURES_WHEN_BROKEN

    def require_room(self, photos: int = 1) -> None:
        """Refuse with 429 unless the queue has room for this many photos."""
        if self._queued + photos > self.max_queue:
            raise too_busy("The queue is full.")

    def submit(self, photos: Sequence[io.BytesIO], prepare: Prepare) -> list[Future[Outcome]]:
        """Queue all of a request's photos, or none. Cancelling a future spares its photo the work not yet begun."""
        with self._changed:
            self.require_room(len(photos))
            self._queued += len(photos)
            self._decoding += len(photos)
        return [self._start(photo, prepare) for photo in photos]

    def close(self) -> None:
        """Finish the photos that were accepted, and end the threads."""
        self._decoders.shutdown()
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._model_thread.join()

    def _start(self, photo: io.BytesIO, prepare: Prepare) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.add_done_callback(partial(self._leave_queue, photo))
        self._decoders.submit(self._decode, photo, prepare, future)
        return future

    def _leave_queue(self, photo: io.BytesIO, future: Future[Outcome]) -> None:
        """Free a photo's place and its bytes, once it has an outcome or has been cancelled."""
        photo.close()
        with self._changed:
            self._queued -= 1
        if future.cancelled():
            label = "abandoned"
        elif isinstance(future.result(), Caption):
            label = "captioned"
        else:
            label = "failed" if isinstance(future.result(), ModelError) else "unreadable"
        self._metrics.photos.labels(label).inc()

    # On a decoding thread.

    def _prepare(self, photo: io.BytesIO, prepare: Prepare) -> PreparedInput | CapkitError:
        try:
            return prepare(photo)
        except CapkitError as error:
            return CapkitError(str(error))  # without the traceback, whose frames hold the decoded pixels
        except Exception as error:
            return _model_error(error)

    def _decode(self, photo: io.BytesIO, prepare: Prepare, future: Future[Outcome]) -> None:
        row = CapkitError("Its client has gone.") if future.cancelled() else self._prepare(photo, prepare)
        with self._changed:
            self._decoding -= 1
            if not isinstance(row, CapkitError):
                self._ready.append((row, future))
            self._changed.notify()
        if isinstance(row, CapkitError) and future.set_running_or_notify_cancel():
            future.set_result(row)

    # On the model's thread.

    def _take_batch(self) -> list[_ReadyPhoto]:
        """Wait for photos, and take up to a batch of those that are still wanted. Return none once closed."""
        max_batch = self.model.max_batch
        batch: list[_ReadyPhoto] = []
        with self._changed:
            while not batch and (self._ready or not self._is_closed):
                self._changed.wait_for(lambda: self._ready or self._is_closed)
                self._changed.wait_for(lambda: not self._decoding or len(self._ready) >= max_batch, GATHER_SECONDS)
                while self._ready and len(batch) < max_batch:
                    row, future = self._ready.popleft()
                    if future.set_running_or_notify_cancel():  # from here on, it cannot be cancelled
                        batch.append((row, future))
        return batch

    def _caption(self, rows: list[PreparedInput]) -> list[Outcome]:
        """Run one batch. If it fails, run its photos one at a time, so that a failure costs only its own photo."""
        self._metrics.batch_size.observe(len(rows))
        try:
            with self._metrics.batch_seconds.time():
                outcomes = self.model.caption_prepared(rows)
        except Exception as error:
            self._failures_in_a_row += 1
            failure = _model_error(error)
        else:
            self._failures_in_a_row = 0
            return [
                outcome if isinstance(outcome, Caption | UnnameableError) else ModelError(str(outcome))
                for outcome in outcomes
            ]
        if len(rows) == 1:
            return [failure]
        return [self._caption([row])[0] for row in rows]

    def _run_batches(self) -> None:
        while batch := self._take_batch():
            outcomes = self._caption([row for row, _ in batch])
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                future.set_result(outcome)
