"""The `anthropic` and `openai` packages against a real model, directly and through a router.

The model is too small to choose a tool or to think, so its calls are forced, and a parser takes
all that it says at first for reasoning. granite_agents_check.py leaves a model to itself.
"""

import signal
from contextlib import closing
from typing import Literal

import anthropic
import openai
import pytest
from agent_loops import MessagesLoop, ResponsesLoop, anthropic_client, openai_client
from cell import Node, eventually, serving
from faults import Client, send
from pydantic import BaseModel

HELLO = [{"role": "user", "content": "Name a colour."}]


class Answer(BaseModel):
    colour: Literal["red", "green"]


@pytest.fixture(scope="module")
def router(chat_server):
    words = ("route", "--port", 0, "--silence-timeout", 1000, "--worker", chat_server.url)
    with Node(*words) as node:
        client = Client([node])
        client.once("ready")
        yield client


@pytest.fixture(scope="module")
def thinker(small_model):
    flags = ("--dtype", "float32", "--reasoning-parser", "deepseek-r1", "--api-key", "key")
    with serving(small_model, *flags) as server:
        yield server


def two_turns(loop):
    loop.ask("What's the weather in Boston?")
    return loop.turn(must_call=True), loop.turn()


def test_both_apis_give_one_tool_loop_whose_second_turn_reuses_the_first(chat_server, router):
    turns = [
        two_turns(MessagesLoop(chat_server.url, max_tokens=32, cache_salt="messages")),
        two_turns(ResponsesLoop(router.url, max_tokens=32, cache_salt="responses")),
    ]
    assert turns[0] == turns[1]
    for first, second in turns:
        assert len(first.cities) == 1 and first.cached_tokens == 0
        assert second.cached_tokens >= first.prompt_tokens


def test_both_apis_parse_structured_output(chat_server, router):
    with closing(anthropic_client(router.url)) as client:
        message = client.messages.parse(
            model="any",
            max_tokens=99,
            messages=HELLO,
            output_format=Answer,
            extra_body={"temperature": 0},
        )
    with closing(openai_client(chat_server.url)) as client:
        response = client.responses.parse(
            model="any", input=HELLO, text_format=Answer, temperature=0
        )
    assert isinstance(message.parsed_output, Answer)
    assert message.parsed_output == response.output_parsed


def test_a_thinking_budget_gives_what_the_closed_reasoning_would(thinker):
    with closing(anthropic_client(thinker.url, "key")) as client:
        fields = {"model": "any", "max_tokens": 16, "extra_body": {"temperature": 0}}
        budget = {"type": "enabled", "budget_tokens": 4}
        with client.messages.stream(**fields, messages=HELLO, thinking=budget) as stream:
            thought, answer = stream.get_final_message().content
        start = {"role": "assistant", "content": thought.thinking + "</think>"}
        used = stream.get_final_message().usage.output_tokens_details.thinking_tokens
        fields["max_tokens"] -= used
        [continued] = client.messages.create(**fields, messages=[*HELLO, start]).content
    assert answer.text == continued.text.lstrip("\n")


def test_a_stream_of_reasoning_outlives_its_rank(thinker):
    with closing(openai_client(thinker.url, "key")) as client:

        def cluster():
            return client.get(thinker.url + "/cluster", cast_to=object)

        def reasoning():
            fields = {"model": "any", "input": "Tell a story.", "temperature": 0}
            for event in client.responses.create(**fields, max_output_tokens=30, stream=True):
                if event.type == "response.reasoning_text.delta":
                    yield event.delta
            assert event.type == "response.incomplete"

        expected = "".join(reasoning())
        [rank] = cluster()["ranks"]
        deltas = reasoning()
        first = next(deltas)
        send([rank["pid"]], signal.SIGKILL)
        assert first + "".join(deltas) == expected
        eventually(lambda: cluster()["restarts"] == 1, "the restart")


def test_each_package_raises_its_own_errors(thinker):
    fields = {"model": "any", "max_tokens": 1, "messages": HELLO}
    with closing(anthropic_client(thinker.url, "wrong")) as client:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.beta.messages.create(**fields)
        with pytest.raises(anthropic.BadRequestError, match=r"stop_sequences\[0\] is 1"):
            client.with_options(api_key="key").messages.create(**fields, stop_sequences=[1])
    assert anthropic.types.ErrorResponse(**refusal.value.body).error.type == "authentication_error"
    with (
        closing(openai_client(thinker.url, "key")) as client,
        pytest.raises(openai.BadRequestError) as refusal,
    ):
        client.responses.create(model="any", input="hi", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
