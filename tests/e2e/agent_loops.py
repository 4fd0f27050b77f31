"""Streamed tool loops through the `anthropic` and `openai` packages, which check every event
against their own types."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai

WEATHER = {"Boston": {"celsius": 17, "sky": "fog"}, "Paris": {"celsius": 23, "sky": "sun"}}
DESCRIPTION = "Get the current weather in a city."
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": list(WEATHER)}},
    "required": ["city"],
    "additionalProperties": False,
}


def anthropic_client(url: str, key: str = "none") -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def openai_client(url: str, key: str = "none") -> openai.OpenAI:
    return openai.OpenAI(
        base_url=url + "/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


@dataclass
class Turn:
    """One reply of the model."""

    text: str
    cities: list[str]  # Those whose weather it has asked for.
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = field(compare=False)


class Loop:
    """A conversation. Each turn answers the calls that it gets, ready for the next."""

    def __init__(self, url: str, key: str = "none", max_tokens: int = 60, **extra: object) -> None:
        self.url, self.key, self.max_tokens = url, key, max_tokens
        self.extra = {"temperature": 0, **extra}
        self.history: list[Any] = []

    def ask(self, question: str) -> None:
        self.history.append({"role": "user", "content": question})

    def turn(self, on_delta: Callable[[], object] = lambda: None, must_call: bool = False) -> Turn:
        raise NotImplementedError


class MessagesLoop(Loop):
    def turn(self, on_delta: Callable[[], object] = lambda: None, must_call: bool = False) -> Turn:
        fields: dict[str, Any] = {
            "model": "any",
            "messages": self.history,
            "tools": [{"name": "get_weather", "description": DESCRIPTION, "input_schema": SCHEMA}],
            "tool_choice": {"type": "tool", "name": "get_weather"}
            if must_call
            else {"type": "auto"},
        }
        with closing(anthropic_client(self.url, self.key)) as client:
            counted = client.messages.count_tokens(**fields).input_tokens
            with client.messages.stream(
                **fields, max_tokens=self.max_tokens, extra_body=self.extra
            ) as stream:
                for event in stream:
                    if event.type == "content_block_delta":
                        on_delta()
                reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert (reply.stop_reason == "tool_use") == bool(calls), reply
        cities = [str(call.input["city"]) for call in calls]
        self.history.append({"role": "assistant", "content": reply.content})
        if calls:
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": call.id,
                    "content": json.dumps(WEATHER[city]),
                }
                for call, city in zip(calls, cities, strict=True)
            ]
            self.history.append({"role": "user", "content": results})
        cached = reply.usage.cache_read_input_tokens or 0
        assert reply.usage.input_tokens + cached == counted, reply.usage
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Turn(text, cities, counted, reply.usage.output_tokens, cached)


class ResponsesLoop(Loop):
    def turn(self, on_delta: Callable[[], object] = lambda: None, must_call: bool = False) -> Turn:
        tool = {"type": "function", "name": "get_weather"}
        fields: dict[str, Any] = {
            "model": "any",
            "input": self.history,
            "tools": [tool | {"description": DESCRIPTION, "parameters": SCHEMA}],
            "tool_choice": tool if must_call else "auto",
        }
        with closing(openai_client(self.url, self.key)) as client:
            counted = client.responses.input_tokens.count(**fields).input_tokens
            events = []
            with client.responses.stream(
                **fields, max_output_tokens=self.max_tokens, store=False, extra_body=self.extra
            ) as stream:
                for event in stream:
                    events.append(event)
                    if event.type.endswith(".delta"):
                        on_delta()
        last = events[-1]
        assert last.type == "response.completed" or last.type == "response.incomplete", last
        reply = last.response
        calls = [item for item in reply.output if item.type == "function_call"]
        cities = [json.loads(call.arguments)["city"] for call in calls]
        self.history += reply.output
        self.history += [
            {"type": "function_call_output", "call_id": call.call_id}
            | {"output": json.dumps(WEATHER[city])}
            for call, city in zip(calls, cities, strict=True)
        ]
        assert reply.usage and reply.usage.input_tokens == counted, reply.usage
        cached = reply.usage.input_tokens_details.cached_tokens
        return Turn(reply.output_text, cities, counted, reply.usage.output_tokens, cached)
