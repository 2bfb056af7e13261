"""What an operator is told: which model runs, Prometheus's metrics, and the log of requests."""

import logging
import time
from collections.abc import Collection
from datetime import UTC, datetime

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capkit import __version__
from capkit.api import LoadedModel
from capkit.config import WEIGHTS_FILE
from capkit.serve.answers import Identity
from capkit.utils.display import printable
from capkit.utils.files import file_digest

log = logging.getLogger(__name__)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def identify(model: LoadedModel) -> Identity:
    """Name a model by its folder, without the path. An export has the digest of the model that it was made from."""
    folder = model.pipeline.require_model()
    export = model.pipeline.export
    digest = export.manifest.weights_sha256 if export else file_digest(folder / WEIGHTS_FILE)
    name = printable(folder.resolve().name)
    return Identity(model_name=name, model_digest=f"sha256:{digest}", capkit_version=__version__)


class Metrics:
    """One server's counters. Every label comes from a fixed set, so no client can make new series."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.identity = Info("capkit", "The model, and capkit's version.", registry=registry)
        self.requests = Counter("capkit_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "capkit_request_seconds", "Time from headers to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.photos = Counter("capkit_photos", "Photos that left the queue.", ["outcome"], registry=registry)
        self.batch_size = Histogram("capkit_batch_size", "Photos in a batch.", buckets=_BATCH_SIZES, registry=registry)
        self.batch_seconds = Histogram(
            "capkit_batch_seconds", "The model's time for a batch.", buckets=_SECONDS, registry=registry
        )
        self.queued_photos = Gauge("capkit_queued_photos", "Photos accepted and not finished.", registry=registry)
        self.upload_bytes = Gauge("capkit_upload_bytes", "Bytes of uploads held in memory.", registry=registry)


class MonitoringMiddleware:
    """Counts and times each request, and writes a line of JSON for it to `request_log`, if there is one.

    A path that is not one of `paths` is recorded as `other`. Nothing else that a client wrote is recorded, since even
    a query can hold a caption's words.
    """

    def __init__(
        self, app: ASGIApp, metrics: Metrics, paths: Collection[str], request_log: logging.Handler | None
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._paths = paths
        self._request_log = request_log

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self._paths else "other"
        self._metrics.requests.labels(route, status).inc()
        self._metrics.request_seconds.labels(route).observe(seconds)
        if self._request_log is None:
            return
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "client": scope["client"][0] if scope["client"] else None,
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
        }
        try:
            self._request_log.handle(logging.makeLogRecord({"msg": msgspec.json.encode(line).decode()}))
        except OSError as error:  # from opening the file again. The request itself has succeeded
            log.error("Cannot write the request log: %s", error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, record_and_send)
