"""Sampled replies of a real model keep to their schema, as pydantic judges it."""

import json
import os
import re
from typing import Literal

import openai
import pytest
from cell import serving
from pydantic import BaseModel, ConfigDict, Field

# A longer run, by hand: LOCKSTEP_STRUCTURED_REPLIES=200.
REPLIES = int(os.environ.get("LOCKSTEP_STRUCTURED_REPLIES", "8"))
ASK = {"model": "any", "messages": [{"role": "user", "content": "Invent a pet. Answer in JSON."}]}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Owner(Strict):
    title: Literal["Mr", "Ms", "Dr"]
    postcode: str = Field(pattern=r"^[A-Z]\d{2}$")


class Pet(Strict):
    name: str = Field(min_length=1, max_length=12)
    age: int = Field(ge=0, le=30)
    tame: bool | None
    owners: list[Owner] = Field(max_length=1)


@pytest.fixture(scope="module")
def server(small_model):
    """On two ranks, with a cache so small that requests wait and are retracted."""
    with serving(small_model, "--tp", 2, "--max-total-tokens", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def test_every_sampled_reply_fits_its_schema(client):
    texts = []
    for seed in range(0, REPLIES, 100):
        reply = client.chat.completions.parse(
            **ASK, response_format=Pet, n=min(100, REPLIES - seed), seed=seed, temperature=1
        )
        assert all(choice.finish_reason == "stop" for choice in reply.choices)
        assert all(isinstance(choice.message.parsed, Pet) for choice in reply.choices)
        texts += [choice.message.content for choice in reply.choices]
    assert len(texts) == REPLIES and len(set(texts)) > REPLIES // 2


def test_a_named_tool_is_called_and_its_result_goes_back(client):
    tools = [openai.pydantic_function_tool(Owner, name="register")]
    choice = {"type": "function", "function": {"name": "register"}}
    with client.chat.completions.stream(**ASK, tools=tools, tool_choice=choice, seed=1) as stream:
        reply = stream.get_final_completion().choices[0]
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, call.function.name) == ("tool_calls", "register")
    assert isinstance(call.function.parsed_arguments, Owner)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Registered."}
    messages = [*ASK["messages"], json.loads(reply.message.model_dump_json()), result]
    answer = client.chat.completions.create(model="any", messages=messages, max_tokens=2)
    assert answer.choices[0].message.content


def test_a_regex_binds_only_its_own_row_of_a_batch(server):
    pattern = r" (north|south)-\d{3}é"
    free = {"temperature": 0, "max_new_tokens": 12}
    body = {"text": ["The way is"] * 2, "sampling_params": [free | {"regex": pattern}, free]}
    bound, other = server.ok("/generate", body)
    assert re.fullmatch(pattern, bound["text"])
    assert bound["meta_info"]["finish_reason"]["type"] == "stop"
    assert not re.match(pattern, other["text"])
