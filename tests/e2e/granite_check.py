"""Checks the published Granite MoE against transformers' stored tokens, and takes a tool call
there and back through the `openai` client. It downloads 2.6 GB, so CI does not run it.

    python tests/e2e/granite_check.py
"""

import json
from typing import Any

import openai
from cell import Server, serving
from reference import FOLDER, cases_of

MODEL = json.loads((FOLDER / "granite_chats.json").read_text())["model"]
CASES = cases_of("granite_chats")


def check_tokens(server: Server) -> None:
    for case in CASES:
        fields = {"temperature": 0, "max_tokens": len(case["tokens"]), "return_token_ids": True}
        [choice] = server.ok("/v1/chat/completions", case["chat"] | fields)["choices"]
        assert choice["prompt_token_ids"] == case["prompt"], choice
        assert choice["token_ids"] == case["tokens"], choice
        print(f"{len(case['tokens'])} tokens match: {choice['message']}")


def check_tool_call(client: openai.OpenAI) -> None:
    assert client.models.retrieve(MODEL).id == MODEL
    messages: list[Any] = [{"role": "user", "content": "What's the weather in Boston?"}]
    fields: dict[str, Any] = {"model": MODEL, "tools": CASES[-1]["chat"]["tools"], "temperature": 0}
    [choice] = client.chat.completions.create(messages=messages, max_tokens=40, **fields).choices
    assert choice.finish_reason == "tool_calls" and choice.message.content is None, choice
    [call] = choice.message.tool_calls
    assert call.function.name == "get_weather", call
    assert json.loads(call.function.arguments) == {"city": "Boston"}, call

    [tool] = fields["tools"]
    strict: dict[str, Any] = fields | {
        "tools": [tool | {"function": tool["function"] | {"strict": True}}]
    }
    [bound] = client.chat.completions.create(messages=messages, max_tokens=40, **strict).choices
    assert bound.finish_reason == "tool_calls" and bound.message.content is None, bound

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "fog"}'}
    messages += [choice.message, result]
    [choice] = client.chat.completions.create(messages=messages, max_tokens=30, **fields).choices
    assert "17" in choice.message.content, choice
    print(f"{call.function} led to: {choice.message.content}")


if __name__ == "__main__":
    with serving(MODEL, "--dtype", "float32", "--context-length", 1024) as granite:
        check_tokens(granite)
        with openai.OpenAI(base_url=granite.url + "/v1", api_key="none") as granite_client:
            check_tool_call(granite_client)
