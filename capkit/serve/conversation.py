"""Read the images and the controls out of a request to OpenAI's chat completions or Responses API.

Tools send many fields that mean nothing to a captioner, such as a prompt or a temperature, and cannot be told to leave
them out. Those are accepted and have no effect. A field that asks for another kind of reply is refused.
"""

import binascii
import difflib
import io
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from capkit.media import formats
from capkit.serve.controls import CONTROL_NAMES
from capkit.serve.uploads import named_photo, too_many_photos
from capkit.utils.files import decode_json

# A value takes far more memory decoded than as text. Each but the first follows a comma, and base64 has no commas.
_MAX_JSON_COMMAS = 100_000
_DATA_URL_START = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_HOW_TO_SEND = "Send each image in a part's image_url, as data:image/jpeg;base64,..."

# A request's fields by name, with their values left undecoded.
_Fields = Annotated[dict[Annotated[str, msgspec.Meta(max_length=100)], msgspec.Raw], msgspec.Meta(max_length=100)]


class ImageUrl(msgspec.Struct):
    """An image in base64, with or without the start of a `data:` URL."""

    url: str


class Part(msgspec.Struct):
    """A piece of a message. Its text is not read."""

    type: str
    image_url: ImageUrl | str | None = None


class Message(msgspec.Struct):
    """One turn of a conversation."""

    content: str | list[Part] | None = None
    images: list[Any] | None = None  # where Ollama's API has them. It is read only to be refused

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else []


class Typed(msgspec.Struct):
    """An object of which only the type matters."""

    type: str


class StreamOptions(msgspec.Struct):
    """What a stream holds beyond the text."""

    include_usage: bool | None = None


class TextOptions(msgspec.Struct):
    """The form that the reply's text must have."""

    format: Typed | None = None


class ChatRequest(msgspec.Struct):
    """The fields of a chat completion request that have an effect, or that may be refused."""

    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | Annotated[list[str], msgspec.Meta(max_length=100)] | None = None
    response_format: Typed | None = None
    tool_choice: Literal["none", "auto", "required"] | Typed | None = None
    modalities: list[str] | None = None
    logprobs: bool | None = None


class ResponsesRequest(msgspec.Struct):
    """The same, of a Responses request."""

    input: str | list[Message]
    stream: bool | None = None
    max_output_tokens: int | None = None
    text: TextOptions | None = None
    tool_choice: Literal["none", "auto", "required"] | Typed | None = None
    top_logprobs: int | None = None


class Question(NamedTuple):
    """A request in either API, and what it asks of the model."""

    request: ChatRequest | ResponsesRequest  # without its messages, whose base64 would wait in memory
    photos: list[io.BytesIO]  # none if it holds only text
    controls: dict[str, Any]
    max_tokens: int | None


def _refuse_misspelt_controls(names: Iterable[str]) -> None:
    """Refuse a field such as `max_word`, which would otherwise pass as one of the many that have no effect."""
    for name in names:
        meant = difflib.get_close_matches(name.lower(), CONTROL_NAMES, n=1, cutoff=0.85)
        if meant:
            raise HTTPException(400, f"There is no field named {name!r}. Did you mean {meant[0]}?")


def _decode_base64(text: str) -> bytes:
    """Decode base64 in either alphabet, wrapped or not, with or without its padding."""
    encoded = text.encode("ascii").translate(_FROM_URL_SAFE, delete=b" \r\n")
    return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)


def _decode_image(url: str) -> bytes:
    start = _DATA_URL_START.match(url)
    try:
        if start:
            return _decode_base64(url[start.end() :])
        content = _decode_base64(url)
        formats.identify(io.BytesIO(content))  # a path can be valid base64 too
        return content
    except ValueError:
        if start:
            raise HTTPException(400, "The image's data: URL does not hold valid base64.") from None
        raise HTTPException(400, f"This server fetches no URL and opens no path. {_HOW_TO_SEND}") from None


def _last_photos(messages: Sequence[Message], max_photos: int) -> list[io.BytesIO]:
    """Return the images of the last message that has any.

    A chat program sends the whole conversation each time, and the earlier images have had their captions. An
    attachment in another form is refused, or its sender would store another's caption, or the reply to text alone.
    """
    for message in reversed(messages):
        images = [part.image_url for part in message.parts if part.image_url is not None]
        if len(images) > max_photos:
            raise too_many_photos(max_photos)
        if images:
            urls = [image if isinstance(image, str) else image.url for image in images]
            return [named_photo(_decode_image(url), f"image {number}") for number, url in enumerate(urls, 1)]
        if message.images or any(part.type not in _TEXT_PARTS for part in message.parts):
            raise HTTPException(400, f"A message has an attachment that this server cannot read. {_HOW_TO_SEND}")
    return []


def read_question(body: bytes, api: type[ChatRequest | ResponsesRequest], max_photos: int) -> Question:
    """Decode a request. Refuse with 400 one that is malformed, or that asks for more than plain text."""
    if body.count(b",") > _MAX_JSON_COMMAS:
        raise HTTPException(413, f"A request's JSON may hold {_MAX_JSON_COMMAS:,} commas. Send fewer messages.")
    try:
        fields = decode_json(body, _Fields)
        request = decode_json(body, api)
        controls = {name: decode_json(fields[name]) for name in CONTROL_NAMES if name in fields}
    except msgspec.DecodeError as error:
        raise HTTPException(400, f"The body is not a request of this API in JSON: {error}.") from None
    _refuse_misspelt_controls(fields.keys() - {*api.__struct_fields__, *CONTROL_NAMES})

    asks_for_more = {"tool_choice": request.tool_choice not in (None, "none", "auto")}
    if isinstance(request, ChatRequest):
        asks_for_more["response_format"] = request.response_format not in (None, Typed("text"))
        asks_for_more["modalities"] = any(modality != "text" for modality in request.modalities or ())
        asks_for_more["logprobs"] = bool(request.logprobs)
        if request.n not in (None, 1):
            if controls.get("alternatives") not in (None, request.n):
                raise HTTPException(400, "n and alternatives mean the same, and they differ. Keep one.")
            controls["alternatives"] = request.n
        limits = [request.max_tokens, request.max_completion_tokens]
        messages = request.messages
        request.messages = []
    else:
        asks_for_more["text.format"] = request.text is not None and request.text.format not in (None, Typed("text"))
        asks_for_more["top_logprobs"] = bool(request.top_logprobs)
        asks_for_more["alternatives"] = controls.get("alternatives") not in (None, 1)  # a response has no choices
        limits = [request.max_output_tokens]
        messages = request.input if isinstance(request.input, list) else []
        request.input = []
    for name, is_asked in asks_for_more.items():
        if is_asked:
            raise HTTPException(400, f"This server replies only with a caption as plain text. Leave out {name}.")
    max_tokens = min((limit for limit in limits if limit and limit > 0), default=None)  # some tools send -1 for none
    return Question(request, _last_photos(messages, max_photos), controls, max_tokens)
