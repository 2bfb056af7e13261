"""Start the server, and stop it without losing a request."""

import asyncio
import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import WatchedFileHandler
from pathlib import Path

import uvicorn
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from capkit.api import LoadedModel, load_model
from capkit.decoding.options import DecodingOptions
from capkit.errors import CapkitError
from capkit.runtime.interface import bucket
from capkit.runtime.options import LoadOptions
from capkit.serve import uploads
from capkit.serve.access import KEY_VARIABLE, AccessMiddleware, is_loopback
from capkit.serve.app import OPEN_PATHS, create_app
from capkit.serve.batching import Batcher
from capkit.serve.monitoring import Metrics, MonitoringMiddleware

log = logging.getLogger(__name__)

# By default the queue holds this many batches, and at least this many photos.
_QUEUED_BATCHES = 4
_MIN_QUEUE = 64


@dataclass(frozen=True)
class ServerOptions:
    """Where the server listens, who may use it, how much it accepts, and what it records."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free one
    api_key: str | None = field(default=None, repr=False)
    max_upload_mb: float = 32  # for a request's whole body
    max_queue: int | None = None  # photos
    request_log: Path | None = None
    decoding: DecodingOptions = field(default_factory=DecodingOptions)  # for a request that sets no control

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key.strip()):  # it must fit in a header
            raise CapkitError("The API key must be ASCII letters, digits or punctuation, with no spaces.")
        if not 0 < self.max_upload_mb < float("inf"):
            raise CapkitError(f"--max-upload-mb must be a number above 0, not {self.max_upload_mb:g}.")


class _Connection(H11Protocol):
    """An HTTP connection that is dropped when its client keeps it waiting outside a request.

    Uvicorn would wait for ever for headers that never end, or for a client that does not read its response, and enough
    such clients would use up the sockets. It has no setting for either, and an application sees neither, so this reads
    its `cycle` and `flow`. Its h11 parser is chosen because it limits the size of headers.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waited_at_request: object = False  # the latest request at the last check, if the client was awaited
        self._check_progress()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check_progress(self) -> None:
        request = self.cycle  # None before the first
        waits_for_client = request is None or request.response_complete or self.flow.write_paused
        if waits_for_client and request is self._waited_at_request:
            self.transport.abort()
            return
        self._waited_at_request = request if waits_for_client else False
        self._next_check = self.loop.call_later(uploads.STALL_SECONDS, self._check_progress)


@contextmanager
def _naming_the_address(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not a valid name"
        raise CapkitError(
            f"Cannot listen on {options.host!r}, port {options.port}: {cause}. Choose another --host or --port."
        ) from None


def bind(options: ServerOptions) -> socket.socket:
    """Return a socket that has its address but does not listen yet. Beyond loopback, that needs an API key."""
    with _naming_the_address(options):
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # IPv4, if there is one
        if not is_loopback(str(address[0])) and options.api_key is None:
            raise CapkitError(
                f"Other machines could reach {options.host}, so it needs an API key. Put one in {KEY_VARIABLE}, "
                "or leave out --host."
            )
        # Only if the protocol is named does asyncio turn off Nagle's algorithm, which holds up a response by 40 ms.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            if os.name == "posix":  # so that a restart can take the port at once. On Windows it would share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    return listener


def _open_request_log(path: Path) -> logging.Handler:
    """Open a file to add lines to. It is opened again after a tool such as logrotate has moved it."""
    try:
        return WatchedFileHandler(path, encoding="utf-8")
    except OSError as error:
        raise CapkitError(f"Cannot write to {path}: {error.strerror}. Choose another --request-log.") from None


def _warm_up(model: LoadedModel) -> None:
    """Run each batch size that is slow the first time. A GPU captures a graph for each power of two."""
    model.pipeline.require_extractor()
    largest = 1 if model.runtime.device == "cpu" else model.max_batch
    model.warm_up(sorted({bucket(size, largest) for size in range(1, largest + 1)}))


class Server:
    """A model behind a socket from `bind`. The socket begins to listen only once the model is warm."""

    def __init__(self, model: LoadedModel, listener: socket.socket, options: ServerOptions) -> None:
        self._request_log = _open_request_log(options.request_log) if options.request_log else None
        _warm_up(model)
        with _naming_the_address(options):
            listener.listen()
        self._listener = listener
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if listener.family == socket.AF_INET6 else f"http://{address}:{port}"

        metrics = Metrics()
        max_queue = options.max_queue or max(_MIN_QUEUE, _QUEUED_BATCHES * model.max_batch)
        self._batcher = Batcher(model, max_queue, metrics)
        app = create_app(self._batcher, metrics, options.decoding, needs_key=options.api_key is not None)
        paths = {route.path for route in app.routes if isinstance(route, Route)}
        guarded = AccessMiddleware(app, options.host, options.api_key, OPEN_PATHS)
        monitored = MonitoringMiddleware(guarded, metrics, paths, self._request_log)
        limited = uploads.UploadMiddleware(monitored, round(options.max_upload_mb * uploads.MEGABYTE))
        metrics.upload_bytes.set_function(lambda: limited.held_bytes)
        config = uvicorn.Config(
            limited,
            http=_Connection,
            ws="none",
            lifespan="off",
            workers=1,
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="error",  # its warnings are about bad requests, with which any client could fill the log
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Answer requests until `stop` is called, and then finish those that were accepted."""
        try:
            self._uvicorn.run([self._listener])
        finally:
            self._batcher.close()
            if self._request_log:
                self._request_log.close()

    def stop(self) -> None:
        """Ask `run` to end. Any thread or signal handler may call this."""
        self._uvicorn.should_exit = True


def serve(model: Path | None, load: LoadOptions, options: ServerOptions) -> None:
    """Serve a model until SIGTERM or Ctrl-C."""
    # A log that cannot be written, or a port in use, is reported before the model loads.
    if options.request_log:
        _open_request_log(options.request_log).close()
    with bind(options) as listener:
        server = Server(load_model(model, load, check_options=options.decoding), listener, options)
        # Uvicorn handles these while it runs, and afterwards raises them again, which would make a clean stop an error.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: server.stop())
        log.info("Serving on %s%s", server.url, " (it needs the API key)" if options.api_key else "")
        server.run()
    log.info("Stopped.")
