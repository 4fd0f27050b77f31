"""Sampled replies of a real model keep to their schema, as pydantic judges it."""

import json
import os
import re
from pathlib import Path
from typing import Literal

import jsonschema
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


def sampled(server, schema, **fields):
    """The texts of the replies that end by themselves."""
    body = {"prompt": "JSON: ", "json_schema": schema, "n": 4, "seed": 0, "max_tokens": 24}
    choices = server.ok("/v1/completions", body | fields)["choices"]
    texts = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
    assert texts, choices
    return texts


def token_of(server, text):
    (token,) = server.ok("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    return str(token)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "string", "pattern": "^yes$|^no$"},
        {"pattern": "^[a-c]{2}$"},
        {"maxLength": 2, "minimum": 1, "maximum": 3},
        {"type": "number", "minimum": 1e-8, "maximum": 1e-7},
        {
            "type": "object",
            "propertyNames": {"enum": ["a", "b"]},
            "additionalProperties": {"type": "integer"},
            "minProperties": 1,
        },
    ],
)
def test_replies_validate(server, value):
    schema = {"type": "object", "properties": {"v": value}, "required": ["v"]}
    # The model would like to write a string, and then to end.
    bias = {token_of(server, ' "'): 20, token_of(server, '"}'): 8, token_of(server, "}"): 15}
    for text in sampled(server, schema, logit_bias=bias):
        jsonschema.validate(json.loads(text), schema)


def test_a_limited_string_can_hold_every_syllable(server):
    tokens = server.ok("/tokenize", {"prompt": "한", "add_special_tokens": False})["tokens"]
    body = {"prompt": "A", "json_schema": {"type": "string", "maxLength": 1}, "temperature": 0}
    # Its last byte would also do as its second.
    bias = {str(token): 100 - 25 * i for i, token in enumerate(tokens)}
    reply = server.ok("/v1/completions", body | {"logit_bias": bias})
    assert "\ud000" <= json.loads(reply["choices"][0]["text"]) <= "\ud7a3"


def test_a_pattern_is_a_search(server):
    schema = {"type": "string", "pattern": "^https://"}
    body = {"prompt": "A link: ", "json_schema": schema, "temperature": 0, "max_tokens": 14}
    reply = server.ok("/v1/completions", body | {"logit_bias": {token_of(server, '"'): -100}})
    assert re.match(r'"https://[^"]', reply["choices"][0]["text"])


def test_a_null_in_a_tools_schema_is_as_if_left_out(server):
    function = {"name": "f", "parameters": {"type": "object", "properties": {}, "required": None}}
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    reply = server.ok("/v1/chat/completions", ASK | tools | {"parallel_tool_calls": False})
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {}


def test_a_costly_grammar_takes_none_of_the_leaders_time(server):
    def ticks(stat):
        return sum(map(int, Path(stat).read_text().rpartition(") ")[2].split()[11:13]))

    def leader_and_all():
        pid = server.nodes[0].process.pid
        return ticks(f"/proc/{pid}/task/{pid}/stat"), ticks(f"/proc/{pid}/stat")

    # Each letter opens ever more ways to parse, and the model is pushed to write long words.
    rules = "root ::= s\ns ::= s s s s | s s s | s s | [a-z ]"
    body = {"prompt": "A", "ebnf": rules, "n": 2, "max_tokens": 200}
    before = leader_and_all()
    bias = {token_of(server, " responsibilities"): 100}
    status, reply = server.request("/v1/completions", body | {"logit_bias": bias})
    leader, whole = (now - then for now, then in zip(leader_and_all(), before, strict=True))
    assert status != 200 and "too slow" in json.dumps(reply)
    assert leader < whole / 2
    assert sampled(server, {"type": "boolean"})
