"""The JSON that the server answers with. The OpenAPI schema is made from these records."""

from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from capkit.decoding.caption import Caption

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}  # those that OpenAI's clients know, by status


class Captioned(msgspec.Struct, kw_only=True, omit_defaults=True):
    """An image's caption, under the keys of `capkit caption --format jsonl`."""

    image: str | None = None  # the file's name, in a form
    caption: str
    log_prob: float
    confidence: float
    keywords: tuple[str, ...] | None = None  # those of the photo, so an alternative has none
    kind: str | None = None
    alternatives: tuple["Captioned", ...] = ()

    @classmethod
    def of(cls, caption: Caption, image: str | None = None) -> "Captioned":
        alternatives = tuple(
            cls(caption=other.text, log_prob=other.log_prob, confidence=other.confidence)
            for other in caption.alternatives
        )
        return cls(
            image=image,
            caption=caption.text,
            log_prob=caption.log_prob,
            confidence=caption.confidence,
            keywords=caption.keywords,
            kind=caption.kind,
            alternatives=alternatives,
        )


class Failed(msgspec.Struct):
    """A file of a form that got no caption."""

    image: str
    error: str


class Identity(msgspec.Struct, kw_only=True):
    """What the server runs: the model's name, the SHA-256 of its weights file, and capkit's version."""

    model_name: str
    model_digest: str
    capkit_version: str


class Health(Identity, kw_only=True):
    """The answer of a server that works."""

    status: str = "ok"


class ListedModel(Identity, kw_only=True):
    """The model, as OpenAI's API lists one."""

    id: str
    object: str = "model"
    created: int
    owned_by: str = "capkit"


class Error(msgspec.Struct, kw_only=True):
    """An error, with the keys that OpenAI's clients read."""

    message: str
    type: str
    param: None = None
    code: str | None


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Return a response that holds `content` as JSON."""
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(refusal: HTTPException) -> Response:
    """Return a refusal as a response."""
    status = refusal.status_code
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    error = Error(message=refusal.detail, type=error_type, code=_CODES.get(status))
    return json_response({"error": error}, status, refusal.headers)


def too_busy(cause: str) -> HTTPException:
    """Return the error for a request that may succeed if it is sent again."""
    return HTTPException(429, f"{cause} Try again shortly.", {"Retry-After": "1"})
