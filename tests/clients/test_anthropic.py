"""The `anthropic` package against the puppet of tests/suite/support/puppet.rs. tests/suite/clients.rs starts the server."""

from typing import Literal

import anthropic
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "get_weather", "description": "The forecast.", "input_schema": SCHEMA}
LIGHT = {"name": "set_light", "input_schema": {"properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}}

both_ways = pytest.mark.parametrize("streams", [False, True])
client = anthropic.Anthropic(max_retries=0)


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def send(streams, max_tokens=200, **request):
    if not streams:
        return client.messages.create(model="any", max_tokens=max_tokens, **request)
    with client.messages.stream(model="any", max_tokens=max_tokens, **request) as stream:
        return stream.get_final_message()


def test_models_with_the_key_in_its_own_header():
    assert [model.id for model in anthropic.Anthropic(api_key="secret").models.list()] == ["puppet"]


@both_ways
def test_thinking_comes_apart_and_the_cache_is_reported(streams):
    request = {"system": f"{streams} " * 20, "messages": QUESTION, "thinking": {"type": "adaptive"}}
    _, message = [send(streams, **request) for _ in range(2)]
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("A greeting is due.", "Hello there, wörld!!")
    assert thought.signature and (message.stop_reason, message.usage.output_tokens) == ("end_turn", 7)
    count = client.messages.count_tokens(model="any", **request).input_tokens
    assert (
        message.usage.input_tokens <= 16 < count == message.usage.input_tokens + message.usage.cache_read_input_tokens
    )


@both_ways
def test_a_tool_is_called_and_its_result_read(streams):
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    message = send(streams, messages=QUESTION, tools=tools)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    call = message.content[2]
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo", "days": 2})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    turns = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert send(streams, messages=turns, tools=tools).content[0].text == "It is fine in Oslo."


def test_a_named_tool_is_enforced():
    message = send(False, messages=QUESTION, tools=[WEATHER, LIGHT], tool_choice={"type": "tool", "name": "set_light"})
    assert (message.content[-1].name, message.content[-1].input) == ("set_light", {"colour": "red"})


def test_a_schema_is_kept():
    message = client.messages.parse(model="any", max_tokens=200, messages=QUESTION, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict)
    assert isinstance(send(True, messages=QUESTION, output_format=Verdict).parsed_output, Verdict)


@both_ways
def test_stops_and_a_prefill(streams):
    message = send(streams, messages=QUESTION, thinking={"type": "disabled"}, stop_sequences=["never", "n ans"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Plai", "stop_sequence", "n ans")
    assert send(streams, messages=QUESTION, max_tokens=2).stop_reason == "max_tokens"
    assert send(streams, messages=[*QUESTION, {"role": "assistant", "content": "Plain"}]).content[0].text == " answer."


def test_an_image_is_refused():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="only text"):
        send(True, messages=[{"role": "user", "content": [image]}])
