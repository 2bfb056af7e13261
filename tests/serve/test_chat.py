"""OpenAI's API, through OpenAI's own client."""

import base64
import json
import select
import socket
import tracemalloc

import openai
import pytest

from capkit.serve.replies import REPLY_WITHOUT_IMAGE
from tests.serve.support import caption_of, data_url


def message(*urls):
    images = [{"type": "image_url", "image_url": {"url": url, "detail": "high"}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": "Describe this as a pirate would."}, *images]}


@pytest.fixture
def ask(client, photos):
    def complete(*messages, **fields):
        messages = messages or [message(data_url(photos["red"]))]
        return client.chat.completions.create(model="any-name", messages=list(messages), **fields)

    return complete


def text_of(completion):
    [choice] = completion.choices
    return choice.message.content


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["capkit"]
    assert client.models.retrieve("some/other-name").id == "capkit"


def test_a_completion_holds_the_caption(ask):
    completion = ask()
    assert text_of(completion) == caption_of("red")
    assert completion.choices[0].finish_reason == "stop"
    assert completion.usage.completion_tokens == 5


def test_a_stream_holds_the_same_caption(ask):
    *chunks, last = ask(stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == caption_of("red")
    assert [choice.finish_reason for choice in choices] == [None, "stop"]
    assert last.usage.total_tokens == 5
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_the_clients_stream_helper_rebuilds_the_completion(client, photos):
    with client.chat.completions.stream(model="capkit", messages=[message(data_url(photos["blue"]))]) as stream:
        assert text_of(stream.get_final_completion()) == caption_of("blue")


@pytest.mark.parametrize("max_tokens", [300, -1, None])
def test_the_fields_that_tools_send_are_accepted(ask, photos, max_tokens):
    completion = ask(
        {"role": "system", "content": "You write captions."},
        message(data_url(photos["red"])),
        max_tokens=max_tokens,
        n=1,
        temperature=0.7,
        top_p=0.9,
        seed=1,
        stop=["<|im_end|>", ""],
        logprobs=False,
        response_format={"type": "text"},
        extra_body={"top_k": 40, "min_p": 0.1, "min_tokens": 0, "repetition_penalty": 1.1, "options": {}},
    )
    assert text_of(completion) == caption_of("red")


def test_a_stop_sequence_ends_the_text(ask):
    assert text_of(ask(stop=" on")) == "a red square"


def test_the_last_message_with_images_gets_a_line_for_each(ask, photos):
    completion = ask(
        message(data_url(photos["red"])),
        {"role": "assistant", "content": caption_of("red")},
        message(data_url(photos["blue"]), data_url(photos["yellow"])),
        {"role": "user", "content": "Go on."},
    )
    assert text_of(completion).splitlines() == [caption_of("blue"), caption_of("yellow")]


def test_a_bare_url_with_wrapped_base64_is_read(ask, photos):
    url = "data:application/octet-stream;base64," + base64.encodebytes(photos["blue"]).decode()
    assert text_of(ask({"role": "user", "content": [{"type": "image_url", "image_url": url}]})) == caption_of("blue")


@pytest.mark.parametrize("start", ["", "data:image/png;base64,"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_base64_is_read_bare_unpadded_or_url_safe(ask, photos, start, encode):
    for extra_bytes in (3, 4, 5):  # each length of padding, and the letters in which the alphabets differ
        url = start + encode(photos["blue"] + b"\xff" * extra_bytes).decode().rstrip("=")
        assert text_of(ask(message(url))) == caption_of("blue")


def test_text_alone_is_answered_whatever_its_limit(ask):
    assert text_of(ask({"role": "user", "content": "Hey, how is it going?"}, max_tokens=1)) == REPLY_WITHOUT_IMAGE
    chunks = ask(message(), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REPLY_WITHOUT_IMAGE


@pytest.mark.parametrize(
    "attachment",
    [
        {"content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]},
        {"content": [{"type": "image_url"}]},
        {"content": "Describe this.", "images": ["AAAA"]},
    ],
)
def test_an_image_in_another_form_is_refused_and_not_passed_over(ask, photos, attachment):
    for earlier in ([], [message(data_url(photos["red"]))]):
        with pytest.raises(openai.BadRequestError, match="cannot read"):
            ask(*earlier, {"role": "user", **attachment})


@pytest.mark.parametrize(
    ("path", "start", "value", "end"),
    [
        ("/v1/chat/completions", b'{"messages":[', b"{}", b"]}"),
        ("/v1/responses", b'{"input":[', b"{}", b"]}"),
        ("/v1/responses", b'{"input":"","ban":[', b"[]", b"]}"),
    ],
)
def test_countless_values_are_refused_before_they_are_decoded(server, path, start, value, end):
    body = start + b",".join([value] * 900_000) + end
    tracemalloc.start()
    try:
        server.post(body, path).refused(413, "fewer messages")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(body)


def test_no_url_is_fetched_and_no_path_is_opened(ask, sample_photos):
    path = sample_photos / "00-red.png"
    with socket.create_server(("127.0.0.1", 0)) as site:
        for url in (f"http://127.0.0.1:{site.getsockname()[1]}/a.png", path.as_uri(), str(path), "/photos/a"):
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                ask(message(url))
        connected, _, _ = select.select([site], [], [], 0)
    assert not connected


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_image_has_its_status(ask, photos, stream):
    cases = [
        (["data:image/png;base64,not*base64"], 400, "valid base64"),
        (["data:image/png;base64,é"], 400, "valid base64"),
        ([data_url(photos["red"])] * 5, 413, "4 images"),
        ([data_url(b"some text")], 415, "not a photo"),
        ([data_url(photos["red"]), data_url(photos["red"][:60])], 422, "Cannot read image 2"),
    ]
    for urls, status, phrase in cases:
        with pytest.raises(openai.APIStatusError, match=phrase) as refusal:
            ask(message(*urls), stream=stream)
        assert refusal.value.status_code == status
        assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"response_format": {"type": "json_object"}}, "Leave out response_format"),
        ({"tool_choice": "required"}, "Leave out tool_choice"),
        ({"modalities": ["text", "audio"]}, "Leave out modalities"),
        ({"logprobs": True}, "Leave out logprobs"),
        ({"n": 0}, r"\$\.n"),
        ({"n": 2, "alternatives": 3}, "Keep one"),
        ({"maxWords": 5}, "Did you mean max_words"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, fields, phrase):
    with pytest.raises(openai.BadRequestError, match=phrase):
        ask(extra_body=fields)


def test_a_wrong_key_is_an_authentication_error(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"\xff": 1}', b'{"a":' + b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_request_gets_400(server, body):
    server.post(body, "/v1/chat/completions").refused(400, "not a request of this API")


def test_a_stream_is_made_of_server_sent_events(server, photos):
    body = json.dumps({"messages": [message(data_url(photos["red"]))], "stream": True}).encode()
    answer = server.post(body, "/v1/chat/completions")
    assert answer.headers.get_content_type() == "text/event-stream"
    assert answer.body.endswith(b'"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
