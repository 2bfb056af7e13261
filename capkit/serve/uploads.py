"""Read requests' bodies into memory, within limits of size and pace. Nothing is written to disk.

An upload is charged for the bytes that have arrived, and not for those that it announces, and it takes no place in the
queue until it is whole. So one that stalls holds only what it has sent, and is soon ended if memory is short.
"""

import asyncio
import io
import time
from contextlib import suppress

from starlette.datastructures import Headers, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capkit.serve.answers import too_busy

MEGABYTE = 1_000_000
PROGRESS_BYTES = 64_000  # an upload makes progress each time that it grows by this much, so a trickle does not count
STALL_SECONDS = 10.0  # it is refused after this long without progress,
SLOW_SECONDS = 1.0  # or after this long while there is no room for another of the largest size
LARGEST_UPLOADS_AT_ONCE = 8  # all uploads together may hold as much memory as these

_SECONDS_BETWEEN_CHECKS = 0.1
_MAX_FIELD_BYTES = 64_000


def named_photo(content: bytes, name: str) -> io.BytesIO:
    """Return a photo as an open file. Its name serves only for messages, and is never used as a path."""
    photo = io.BytesIO(content)
    photo.name = name
    return photo


def too_many_photos(max_photos: int) -> HTTPException:
    """Return the error for a request with more photos than the whole queue holds."""
    return HTTPException(413, f"A request may hold {max_photos} images. Send fewer at a time.")


async def read_body(request: Request) -> bytes:
    """Return the whole body. `Request.body` would keep it in memory for as long as its photos wait."""
    body = io.BytesIO()
    async for chunk in request.stream():
        body.write(chunk)
    return body.getvalue()


class _FormParser(MultiPartParser):
    """Starlette's parser, made to keep files in memory, and to notice a form that was cut short."""

    spool_max_size = 0  # no size makes a file move to disk
    has_ended = False

    def on_end(self) -> None:
        self.has_ended = True


async def read_form(request: Request, max_photos: int) -> tuple[list[io.BytesIO], list[tuple[str, str]]]:
    """Return the parts of a multipart body that have a file name, whatever their field's name, and the other fields."""
    parser = _FormParser(request.headers, request.stream(), max_files=max_photos, max_part_size=_MAX_FIELD_BYTES)
    try:
        parts = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise too_many_photos(max_photos) from None
        raise HTTPException(400, f"Cannot read the form. {error.message}") from None
    photos = []
    fields = []
    for name, value in parts.multi_items():
        if isinstance(value, UploadFile):
            with value.file as file:
                photos.append(named_photo(file.read(), value.filename or name))
        else:
            fields.append((name, value))
    if not parser.has_ended:
        raise HTTPException(400, "The form ends before its last boundary. Send it again.")
    return photos, fields


class UploadMiddleware:
    """Bounds the size of each upload, and of all together. Only the event loop's thread changes it."""

    def __init__(self, app: ASGIApp, max_upload_bytes: int) -> None:
        self._app = app
        self.max_upload_bytes = max_upload_bytes
        self.held_bytes = 0

    @property
    def free_bytes(self) -> int:
        return LARGEST_UPLOADS_AT_ONCE * self.max_upload_bytes - self.held_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(self, scope, receive, send)
        try:
            await self._app(scope, upload.receive, upload.send)
        finally:
            upload.release()


class _Upload:
    """One request's body, as it arrives. Its bytes stay charged until it is answered."""

    def __init__(self, memory: UploadMiddleware, scope: Scope, receive: Receive, send: Send) -> None:
        self._memory = memory
        self._receive = receive
        self._send = send
        self._is_arriving = scope["method"] == "POST"
        self._announced_size = int(Headers(scope=scope).get("content-length", 0))
        self._size = 0
        self._size_at_last_progress = 0
        self._last_progress = time.monotonic()

    def release(self) -> None:
        self._memory.held_bytes -= self._size
        self._size = 0

    def _charge(self, size: int) -> None:
        """Count more bytes, or refuse them."""
        if max(self._announced_size, self._size + size) > self._memory.max_upload_bytes:
            raise HTTPException(
                413,
                f"It is too large: a request may have {self._memory.max_upload_bytes / MEGABYTE:g} MB. "
                "Send less, or start the server with a larger --max-upload-mb.",
            )
        if size > self._memory.free_bytes:
            raise too_busy("Other uploads fill the server's memory.")
        self._memory.held_bytes += size
        self._size += size

    def _require_progress(self) -> None:
        if self._size - self._size_at_last_progress >= PROGRESS_BYTES:
            self._size_at_last_progress = self._size
            self._last_progress = time.monotonic()
        is_memory_short = self._memory.free_bytes < self._memory.max_upload_bytes
        if time.monotonic() - self._last_progress > (SLOW_SECONDS if is_memory_short else STALL_SECONDS):
            self._is_arriving = False
            raise HTTPException(408, "The upload stalled. Send it again.")

    async def receive(self) -> Message:
        """Return the client's next message. A limit raises HTTPException inside the route that reads the body."""
        self._charge(0)  # before a client that asks first is invited to send too much
        while self._is_arriving:
            self._require_progress()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_BETWEEN_CHECKS):
                    message = await self._receive()
                self._is_arriving = message.get("more_body", False)
                self._charge(len(message.get("body", b"")))
                return message
        return await self._receive()

    async def send(self, message: Message) -> None:
        """Pass on the response. After an early refusal, discard the rest of the body for a while before ending it.

        Many clients send their whole body before they read. If the connection closed under them, they would see a
        broken pipe and never the refusal. Clients that do read get it at once, since it has a Content-Length.
        """
        self.release()
        if message["type"] != "http.response.body" or not self._is_arriving:
            await self._send(message)
            return
        await self._send({**message, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                while self._is_arriving:
                    self._is_arriving = (await self._receive()).get("more_body", False)
        await self._send({"type": "http.response.body"})
