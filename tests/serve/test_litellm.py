"""LiteLLM's client, which speaks OpenAI's API in its own way."""

import pytest

from capkit.serve.replies import REPLY_WITHOUT_IMAGE
from tests.serve.support import caption_of, data_url

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]


@pytest.fixture
def litellm(monkeypatch):
    # By default it fetches its price list when it is imported, and reads a .env file. Only its proxy reports usage.
    monkeypatch.setenv("LITELLM_OFFLINE_MODE", "true")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")
    monkeypatch.setenv("no_proxy", "*")
    return pytest.importorskip("litellm")


def test_litellm_gets_answers_through_both_apis(litellm, server, photos):
    deployment = {"model": "openai/capkit", "api_base": f"{server.url}/v1", "api_key": "unused"}
    health_check = litellm.completion(messages=[{"role": "user", "content": "Hi"}], max_tokens=5, **deployment)
    assert health_check.choices[0].message.content == REPLY_WITHOUT_IMAGE

    url = data_url(photos["red"])
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert litellm.completion(messages=messages, **deployment).choices[0].message.content == caption_of("red")
    chunks = litellm.completion(messages=messages, stream=True, **deployment)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == caption_of("red")

    turns = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    assert litellm.responses(input=turns, **deployment).output_text == caption_of("red")
    *_, last = litellm.responses(input=turns, stream=True, **deployment)
    assert last.response.output_text == caption_of("red")
