"""OpenAI's Responses API, through OpenAI's own client."""

import openai
import pytest

from capkit.serve.replies import REPLY_WITHOUT_IMAGE
from tests.serve.support import caption_of, data_url


def turn(*photos):
    images = [{"type": "input_image", "image_url": data_url(photo), "detail": "low"} for photo in photos]
    return {"role": "user", "content": [{"type": "input_text", "text": "Describe the picture."}, *images]}


def test_a_response_holds_the_caption(client, photos):
    response = client.responses.create(
        model="any-name",
        input=[{"role": "system", "content": [{"type": "input_text", "text": "Be brief."}]}, turn(photos["red"])],
        max_output_tokens=512,
        reasoning={"effort": "low"},
        text={"format": {"type": "text"}},
    )
    assert response.output_text == caption_of("red")
    assert response.status == "completed"
    assert response.usage.output_tokens == 5


def test_the_clients_stream_helper_rebuilds_the_response(client, photos):
    with client.responses.stream(model="capkit", input=[turn(photos["blue"])]) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == caption_of("blue")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == caption_of("blue")


def test_a_conversation_goes_on_from_the_servers_own_output(client, photos):
    first = [turn(photos["red"])]
    output = client.responses.create(model="capkit", input=first).output
    response = client.responses.create(model="capkit", input=[*first, *output, turn(photos["blue"], photos["yellow"])])
    assert response.output_text.splitlines() == [caption_of("blue"), caption_of("yellow")]


def test_controls_and_the_limit_on_tokens_steer_the_caption(client, model, photos):
    response = client.responses.create(
        model="capkit", input=[turn(photos["red"])], max_output_tokens=4, extra_body={"style": "sentence"}
    )
    assert response.output_text == model.caption(photos["red"], max_words=4, style="sentence").text


@pytest.mark.parametrize("text_only", ["Hello", [turn()]])
def test_text_alone_is_answered(client, text_only):
    assert client.responses.create(model="capkit", input=text_only).output_text == REPLY_WITHOUT_IMAGE


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"text": {"format": {"type": "json_object"}}}, "Leave out text.format"),
        ({"tool_choice": "required"}, "Leave out tool_choice"),
        ({"top_logprobs": 2}, "Leave out top_logprobs"),
        ({"alternatives": 2}, "Leave out alternatives"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]}, "cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, photos, fields, phrase):
    with pytest.raises(openai.BadRequestError, match=phrase):
        client.responses.create(model="capkit", input=[turn(photos["red"])], extra_body=fields)
