"""Replies in the formats of OpenAI's chat completions and Responses API.

Words count as tokens. The prompt is not read, so it has none. Beam search knows no word for sure until it ends, so a
stream holds its text in one piece. A failure therefore has its own status, and never breaks off a stream.
"""

import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response

from capkit.decoding.caption import Caption
from capkit.serve.answers import json_response
from capkit.serve.conversation import ChatRequest, ResponsesRequest

MODEL_ID = "capkit"
# Health checks and chat programs send text alone, and take an error to mean that the server is broken.
REPLY_WITHOUT_IMAGE = "This model only captions images, and none was attached."


def _choice(index: int, finish_reason: str | None, **content: object) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _chat_completion(request: ChatRequest, texts: list[str]) -> Response:
    """Return a completion with a choice for each text, which ends before the first stop sequence."""
    stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
    for stop in filter(None, stops):
        texts = [text.partition(stop)[0] for text in texts]
    words = sum(len(text.split()) for text in texts)
    usage = {"prompt_tokens": 0, "completion_tokens": words, "total_tokens": words}
    header = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if request.stream else "chat.completion",
        "created": int(time.time()),
        "model": MODEL_ID,
    }
    messages = [{"role": "assistant", "content": text, "refusal": None} for text in texts]
    if not request.stream:
        choices = [_choice(index, "stop", message=message) for index, message in enumerate(messages)]
        return json_response({**header, "choices": choices, "usage": usage})

    chunks: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        chunks.append({**header, "choices": [_choice(index, None, delta=message)]})
        chunks.append({**header, "choices": [_choice(index, "stop", delta={})]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({**header, "choices": [], "usage": usage})
    events = [*map(msgspec.json.encode, chunks), b"[DONE]"]
    return Response(b"".join(b"data: %b\n\n" % event for event in events), media_type="text/event-stream")


def _response(request: ResponsesRequest, text: str) -> Response:
    """Return a response of one message, which is not stored. A stream's events open each level, and close it."""
    part = {"type": "output_text", "text": text, "annotations": []}
    message_id = f"msg_{uuid.uuid4().hex}"
    message = {"id": message_id, "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    words = len(text.split())
    usage = {
        "input_tokens": 0,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": words,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": words,
    }
    response = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": MODEL_ID,
        "status": "completed",
        "output": [message],
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        "usage": usage,
    }
    if not request.stream:
        return json_response(response)

    empty_response: dict[str, Any] = {**response, "status": "in_progress", "output": [], "usage": None}
    empty_message = {**message, "status": "in_progress", "content": []}
    place = {"item_id": message_id, "output_index": 0, "content_index": 0}
    events: dict[str, dict[str, Any]] = {
        "response.created": {"response": empty_response},
        "response.in_progress": {"response": empty_response},
        "response.output_item.added": {"output_index": 0, "item": empty_message},
        "response.content_part.added": {**place, "part": {**part, "text": ""}},
        "response.output_text.delta": {**place, "delta": text, "logprobs": []},
        "response.output_text.done": {**place, "text": text, "logprobs": []},
        "response.content_part.done": {**place, "part": part},
        "response.output_item.done": {"output_index": 0, "item": message},
        "response.completed": {"response": response},
    }
    body = b""
    for number, (event_type, fields) in enumerate(events.items()):
        data = msgspec.json.encode({"type": event_type, "sequence_number": number, **fields})
        body += b"event: %b\ndata: %b\n\n" % (event_type.encode(), data)
    return Response(body, media_type="text/event-stream")


def reply(request: ChatRequest | ResponsesRequest, captions: Sequence[Caption]) -> Response:
    """Return the reply that holds the captions of a request's images, a line for each.

    An image with fewer alternatives than another, such as a chart beside a photo, repeats its last.
    """
    ranked_by_image = [(caption, *caption.alternatives) for caption in captions]
    texts = [] if captions else [REPLY_WITHOUT_IMAGE]
    for rank in range(max(map(len, ranked_by_image), default=0)):
        texts.append("\n".join(ranked[min(rank, len(ranked) - 1)].text for ranked in ranked_by_image))
    return _chat_completion(request, texts) if isinstance(request, ChatRequest) else _response(request, texts[0])
