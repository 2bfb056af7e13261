"""The server's routes."""

import asyncio
import io
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from capkit.decoding.caption import Caption
from capkit.decoding.options import DecodingOptions
from capkit.errors import CapkitError
from capkit.media import formats
from capkit.serve import page
from capkit.serve.answers import Captioned, Failed, Health, ListedModel, error_response, json_response
from capkit.serve.batching import Batcher, ModelError, Outcome, Prepare
from capkit.serve.controls import checked_options, gather_controls
from capkit.serve.conversation import ChatRequest, ResponsesRequest, read_question
from capkit.serve.monitoring import Metrics, identify
from capkit.serve.openapi import build_schema
from capkit.serve.replies import MODEL_ID, reply
from capkit.serve.uploads import named_photo, read_body, read_form

OPEN_PATHS = ("/health", *page.FILES)  # they need no key

_CLIENT_HAS_GONE = 499  # nginx's status for it. Only the metrics see it
_NO_SUCH_PATH = (
    "There is no such path. Send images to /v1/captions, /v1/chat/completions or /v1/responses. "
    "An OpenAI client's base URL ends in /v1. /openapi.json lists every route."
)


class _NotAPhotoError(CapkitError):
    """An upload is in none of the formats that capkit reads."""


def _format_error(photo: io.BytesIO) -> _NotAPhotoError | None:
    """Look at a file's first bytes, so that what is no photo at all takes no place in the queue."""
    try:
        formats.identify(photo)
    except ValueError as error:
        return _NotAPhotoError(f"Cannot read {photo.name}: {error}.")
    return None


def _require_caption(outcome: Outcome) -> Caption:
    """Return a caption, or refuse the whole request with the error that stands in its place."""
    if isinstance(outcome, Caption):
        return outcome
    if isinstance(outcome, ModelError):
        raise HTTPException(500, str(outcome))
    raise HTTPException(415 if isinstance(outcome, _NotAPhotoError) else 422, str(outcome))


async def _wait_while_connected(request: Request, futures: Sequence[Future[Outcome]]) -> list[Outcome]:
    """Wait for the outcomes of a request's photos. If its client goes away first, cancel them."""
    outcomes = asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
    disconnect = asyncio.ensure_future(request.receive())  # the body has been read, so no other message can come
    try:
        await asyncio.wait([outcomes, disconnect], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not outcomes.done():
            raise ClientDisconnect
        return [future.result() for future in futures]
    finally:
        disconnect.cancel()
        for future in futures:
            future.cancel()


class _CaptionRoutes:
    """The routes that take images. `defaults` are the options of a request that sets none."""

    def __init__(self, batcher: Batcher, defaults: DecodingOptions) -> None:
        self._batcher = batcher
        self._model = batcher.model
        self._defaults = defaults

    def _preparer(self, controls: dict[str, object], max_tokens: int | None = None) -> Prepare:
        """Check a request's controls, and return the function that prepares its photos under them."""
        options = checked_options(controls, self._defaults, self._model, max_tokens)
        return partial(self._model.prepare, options=options)

    async def _caption(self, request: Request, photos: Sequence[io.BytesIO], prepare: Prepare) -> list[Outcome]:
        errors = [_format_error(photo) for photo in photos]
        readable = [photo for photo, error in zip(photos, errors, strict=True) if error is None]
        futures = self._batcher.submit(readable, prepare)
        outcomes = iter(await _wait_while_connected(request, futures))
        return [error or next(outcomes) for error in errors]

    async def _caption_body(self, request: Request, prepare: Prepare) -> Caption:
        """Caption the one image that is a request's whole body."""
        self._batcher.require_room()
        content = await read_body(request)
        if not content:
            raise HTTPException(400, "The body is empty. Send an image, or a multipart form of several.")
        [outcome] = await self._caption(request, [named_photo(content, "the image")], prepare)
        return _require_caption(outcome)

    async def captions(self, request: Request) -> Response:
        query = request.query_params.multi_items()
        prepare = self._preparer(gather_controls(query))
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return json_response(Captioned.of(await self._caption_body(request, prepare)))

        self._batcher.require_room()
        photos, fields = await read_form(request, self._batcher.max_queue)
        if fields:
            prepare = self._preparer(gather_controls([*query, *fields]))
        if not photos:
            raise HTTPException(400, "The form holds no file. With curl, add one as: -F image=@photo.jpg")
        results = [
            Captioned.of(outcome, photo.name) if isinstance(outcome, Caption) else Failed(photo.name, str(outcome))
            for photo, outcome in zip(photos, await self._caption(request, photos, prepare), strict=True)
        ]
        return json_response({"results": results})

    async def converse(self, api: type[ChatRequest | ResponsesRequest], request: Request) -> Response:
        """Answer in one of OpenAI's APIs."""
        self._batcher.require_room()
        question = read_question(await read_body(request), api, self._batcher.max_queue)
        outcomes = []
        if question.photos:
            prepare = self._preparer(question.controls, question.max_tokens)
            outcomes = await self._caption(request, question.photos, prepare)
        return reply(question.request, [_require_caption(outcome) for outcome in outcomes])

    async def page_row(self, request: Request) -> Response:
        photo = page.PagePhoto(self._model, self._defaults)
        return json_response(photo.row(await self._caption_body(request, photo.prepare)))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_HAS_GONE)
    if not isinstance(error, HTTPException):
        return error_response(HTTPException(500, "The server failed. Its log says why."))
    if error.status_code == 405 and error.headers:
        message = f"This path takes {error.headers['Allow']}, not {request.method}."
        return error_response(HTTPException(405, message, error.headers))
    return error_response(HTTPException(404, _NO_SUCH_PATH) if error.status_code == 404 else error)


def create_app(batcher: Batcher, metrics: Metrics, defaults: DecodingOptions, needs_key: bool) -> Starlette:
    """Return the application. A route whose answer never changes holds that response in place of a function."""
    identity = asdict(identify(batcher.model))
    metrics.identity.info(identity)
    model = ListedModel(id=MODEL_ID, created=int(time.time()), **identity)

    async def health(request: Request) -> Response:
        if not batcher.is_healthy:
            raise HTTPException(503, "The model keeps failing. The server's log says why.")
        return json_response(Health(**identity))

    async def read_metrics(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    captioning = _CaptionRoutes(batcher, defaults)
    routes = [
        Route("/v1/captions", captioning.captions, methods=["POST"]),
        Route("/v1/chat/completions", partial(captioning.converse, ChatRequest), methods=["POST"]),
        Route("/v1/responses", partial(captioning.converse, ResponsesRequest), methods=["POST"]),
        Route("/page/row", captioning.page_row, methods=["POST"]),
        Route("/v1/models", json_response({"object": "list", "data": [model]}), methods=["GET"]),
        Route("/v1/models/{name:path}", json_response(model), methods=["GET"]),  # it answers to any name
        Route("/openapi.json", json_response(build_schema(needs_key)), methods=["GET"]),
        Route("/metrics", read_metrics),
        Route("/health", health),
        *page.file_routes(),
    ]
    handlers = dict.fromkeys((HTTPException, ClientDisconnect, Exception), _on_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app
