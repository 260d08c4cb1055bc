"""The `openai` package against the puppet of tests/suite/support/puppet.rs. tests/suite/clients.rs starts the server."""

import json
import math
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "Hi"}]
GREETING = "Hello there, wörld!!"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "get_weather", "description": "The forecast.", "parameters": PARAMETERS}
LIGHT = {"name": "set_light", "parameters": {"properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}}

both_ways = pytest.mark.parametrize("streams", [False, True])
client = openai.OpenAI(max_retries=0)


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


def chat(streams, **request):
    if not streams:
        return client.chat.completions.create(model="any", **request)
    with client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **request) as stream:
        return stream.until_done().current_completion_snapshot


def respond(streams, **request):
    if not streams:
        return client.responses.create(model="any", **request)
    with client.responses.stream(model="any", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == response.output_text
    return response


def test_models():
    assert [model.id for model in client.models.list()] == ["puppet"]


@both_ways
def test_chat_parts_reasoning_from_text_and_reports_the_cache(streams):
    messages = [{"role": "user", "content": f"{streams} " * 20}]
    first, second = [chat(streams, messages=messages) for _ in range(2)]
    choice = first.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("A greeting is due.", GREETING)
    assert (choice.finish_reason, first.usage.completion_tokens) == ("stop", 7)
    assert first.usage.prompt_tokens_details.cached_tokens < 16
    assert 0 < second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens <= 16


@both_ways
def test_chat_calls_a_tool_and_reads_its_result(streams):
    tools = [{"type": "function", "function": WEATHER}]
    choice = chat(streams, messages=QUESTION, tools=tools).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo", "days": 2})
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    answer = chat(streams, messages=[*QUESTION, choice.message.to_dict(), result], tools=tools)
    assert answer.choices[0].message.content == "It is fine in Oslo."


def test_chat_enforces_a_named_tool():
    tools = [{"type": "function", "function": function} for function in (WEATHER, LIGHT)]
    choice = {"type": "function", "function": {"name": "set_light"}}
    (call,) = chat(False, messages=QUESTION, tools=tools, tool_choice=choice).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("set_light", {"colour": "red"})


def test_chat_keeps_to_a_schema_after_its_reasoning():
    message = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict) and message.reasoning_content == "A greeting is due."
    assert isinstance(chat(True, messages=QUESTION, response_format=Verdict).choices[0].message.parsed, Verdict)


@both_ways
def test_chat_stops_and_gives_logprobs(streams):
    choice = chat(streams, messages=QUESTION, reasoning_effort="none", stop="n ans", logprobs=True, top_logprobs=2)
    choice = choice.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Plai", "stop")
    assert [(it.token, len(it.top_logprobs)) for it in choice.logprobs.content] == [("Plain", 2), (" answer.", 2)]
    assert chat(streams, messages=QUESTION, max_completion_tokens=2).choices[0].finish_reason == "length"


def test_completions_take_text_or_tokens():
    choice = client.completions.create(model="any", prompt="<|plain|>", logprobs=1).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("Plain answer.", [0, 5])
    chunks = list(client.completions.create(model="any", prompt="<|plain|>", stream=True))
    assert [chunk.choices[0].text for chunk in chunks] == ["Plain", " answer.", ""]
    long = client.completions.create(model="any", prompt=[0, 1], max_tokens=30, extra_body={"ignore_eos": True})
    assert (long.usage.prompt_tokens, long.usage.completion_tokens, long.choices[0].finish_reason) == (2, 30, "length")


def test_embeddings():
    # Left alone, the package asks for base64.
    packed = client.embeddings.create(model="any", input=["a", "b"]).data
    plain = client.embeddings.create(model="any", input="b", encoding_format="float").data[0].embedding
    assert packed[1].embedding == pytest.approx(plain, abs=1e-5) != packed[0].embedding
    short = client.embeddings.create(model="any", input="b", dimensions=8).data[0].embedding
    assert short == pytest.approx([number / math.hypot(*plain[:8]) for number in plain[:8]], abs=1e-5)


@both_ways
def test_responses_part_reasoning_from_text_and_report_the_cache(streams):
    _, response = [respond(streams, instructions="Be kind. " * 9, input="Hi") for _ in range(2)]
    assert (response.output[0].content[0].text, response.output_text) == ("A greeting is due.", GREETING)
    assert response.status == "completed" and response.usage.input_tokens_details.cached_tokens >= 80
    assert respond(streams, input="Hi", max_output_tokens=2).incomplete_details.reason == "max_output_tokens"


@both_ways
def test_responses_call_a_tool_and_read_its_result(streams):
    tools = [{"type": "function", **WEATHER}]
    output = respond(streams, input=QUESTION, tools=tools).output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    assert (output[2].name, json.loads(output[2].arguments)) == ("get_weather", {"city": "Oslo", "days": 2})
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "sunny"}
    assert respond(streams, input=[*QUESTION, *output, result], tools=tools).output_text == "It is fine in Oslo."


def test_responses_keep_to_a_schema():
    assert isinstance(client.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed, Verdict)
    assert isinstance(respond(True, input="Hi", text_format=Verdict).output_parsed, Verdict)


def test_errors_are_the_packages_own():
    with pytest.raises(openai.BadRequestError) as error:
        chat(True, messages=[{"role": "user", "content": "x" * 9000}])
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
