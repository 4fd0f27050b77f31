"""Writes granite_chats.json: transformers' greedy tokens for a few chats with the published
Granite MoE, in float32. tests/e2e/granite_check.py compares lockstep with them."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
# Each chat has a system message, since the template's own holds today's date.
BRIEF = {"role": "system", "content": "Be brief."}
CALLER = {
    "role": "system",
    "content": "To use tools, write <|tool_call|> and a JSON list of calls.",
}
CHATS: list[dict[str, Any]] = [
    {"messages": [BRIEF, {"role": "user", "content": "What is the capital of Australia?"}]},
    {"messages": [BRIEF, {"role": "user", "content": "用中文说一句关于月亮的话。"}]},
    {
        "messages": [
            BRIEF,
            {"role": "user", "content": "Name a prime."},
            {"role": "assistant", "content": "7"},
            {"role": "user", "content": "Square it, in Python."},
        ]
    },
    {
        "messages": [CALLER, {"role": "user", "content": "What's the weather in Boston?"}],
        "tools": [WEATHER],
    },
]
MOST_TOKENS = 24


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
        tokens = output[0, len(prompt) :].tolist()
        cases.append({"chat": chat, "prompt": prompt, "tokens": tokens})
    text = json.dumps({"model": MODEL, "cases": cases}, ensure_ascii=False)
    Path(__file__).with_name("granite_chats.json").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    main()
