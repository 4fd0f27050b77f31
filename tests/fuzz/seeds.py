"""What the fuzz targets start from: seed inputs, and words for their dictionaries."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TEXT_DATA = ROOT / "tests/text/data"

# The string literals of these sources make a target's dictionary.
SOURCES = {
    "grammar": "src/api/grammar/**/*.cc",
    "jinja": "src/text/jinja/*",
    "reply": "src/text/reply/*",
    "requests": "src/api/**/*.cc",
    "safetensors": "src/model/safetensors.cc",
    "tokenizer": "src/text/bpe/*",
}


def grammar_seeds() -> Iterator[bytes]:
    """The schemas of the unit tests, and a sample of each other notation."""
    yield "\0(?:[ab]+|é)\\d{2,3}[^\\s\\u00e9].?".encode()
    yield b'\1root ::= "(" item{0,3} ")" | [a-c]+\nitem ::= root? "\\x41"  # A comment.'
    tests = (ROOT / "tests/api/grammar_test.cc").read_bytes()
    for schema in re.findall(rb'R"\((\{".*?\})\)"', tests, re.DOTALL):
        yield b"\2" + schema


def jinja_seeds() -> Iterator[bytes]:
    variables = {"n": 3, "text": " héllo\n", "numbers": [3, 1], "user": {"name": "Zoë"}}
    for line in (TEXT_DATA / "jinja_cases.txt").read_text().splitlines():
        yield f"{line}\0{json.dumps(variables)}".replace("⏎", "\n").encode()
    yield (ROOT / "tests/fuzz/chat_template.jinja").read_bytes()


def reply_seeds() -> Iterator[bytes]:
    begin, end = (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    )
    outputs = [
        "Plain é",
        f'{begin}function<｜tool▁sep｜>f\n```json\n{{"a": 1}}\n```{end}',
        f'{begin}f<｜tool▁sep｜>{{"a": "}}"}}{end}',
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="true">b</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        '<tool_call>\n{"name": "f", "arguments": {"a": [1]}}\n</tool_call>',
        '<|tool_call|>[{"name": "f", "arguments": {"a": [1]}}]',
    ]
    for parser, output in enumerate(outputs):
        yield bytes([1, parser]) + f"end\0<think>\nHm.</think>\n{output}".encode()


def requests_seeds() -> Iterator[bytes]:
    schema = {
        "type": "object",
        "properties": {
            "a": {"type": "string", "pattern": r"^[^\d\x41-\u00e9]\s.$"},
            "b": {"type": "array", "items": {"$ref": "#/$defs/b"}},
            "c": {"enum": ["x"], "maxLength": 3},
        },
        "required": ["a"],
        "$defs": {"b": {"anyOf": [{"type": "null"}]}},
    }
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
    chat = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hé"}]},
            {"role": "assistant", "reasoning": "r", "tool_calls": [call]},
        ],
        "tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}],
        "chat_template_kwargs": {"thinking": True},
    }
    sampling = {"n": 2, "stop": ["a"], "logit_bias": {"3": 1}, "top_p": 0.5, "seed": 1}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    thought = {"type": "thinking", "thinking": "", "signature": "lockstep1.6869"}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    messages = {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "assistant", "content": [thought, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
        ],
        "tools": [{"name": "f", "input_schema": schema}],
        "thinking": {"type": "adaptive"},
        "max_tokens": 900,
    }
    custom = {"type": "custom", "name": "p", "format": {"type": "text"}}
    responses = {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hé"}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "p", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "y"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
        "include": ["reasoning.encrypted_content"],
    }
    bodies = [
        (0, {**chat, **stream, "logprobs": True, "top_logprobs": 2}),
        (0, {**chat, "tool_choice": "required"}),
        (
            0,
            {**chat, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        ),
        (1, {"prompt": ["é a", [1, 2]], "echo": True, "logprobs": 1, **sampling}),
        (1, {"prompt": "a", "structured_outputs": {"choice": ["a"]}, **stream}),
        (2, {"text": ["a", "b"], "sampling_params": [sampling, {}], "rid": "r", **scores}),
        (2, {"input_ids": [1], "sampling_params": {"json_schema": json.dumps(schema)}}),
        (3, {**chat, "return_token_strs": True}),
        (4, {"tokens": [1, 200]}),
        (5, {"rid": "r"}),
        (6, messages),
        (6, {**messages, **stream}),
        (7, messages),
        (8, responses),
        (8, {**responses, **stream}),
    ]
    for site in range(2):
        yield from (bytes([site, route]) + json.dumps(body).encode() for route, body in bodies)


def safetensors_seeds() -> Iterator[bytes]:
    tensor = {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}
    header = json.dumps({"__metadata__": {"format": "pt"}, "w": tensor}).encode()
    yield header
    yield struct.pack("<Q", len(header)) + header + bytes(12)


def tokenizer_seeds() -> Iterator[bytes]:
    text = "It's 1234 e\u0301  北京\r\n<think>[L] ...🙂".encode()
    for index, path in enumerate(sorted(TEXT_DATA.glob("tokenizers/*/tokenizer.json"))):
        yield bytes([index]) + text
        # With a vocabulary this small, most changes fall on the rest of the definition.
        definition = json.loads(path.read_text())
        definition["model"] |= {"vocab": {"I": 0, "t": 1, "It": 2}, "merges": [["I", "t"]]}
        definition["added_tokens"] = definition["added_tokens"][-3:]
        yield json.dumps(definition, ensure_ascii=False).encode() + b"\0" + text


SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    "grammar": grammar_seeds,
    "jinja": jinja_seeds,
    "reply": reply_seeds,
    "requests": requests_seeds,
    "safetensors": safetensors_seeds,
    "tokenizer": tokenizer_seeds,
}


def dictionary(name: str) -> str:
    """In libFuzzer's format."""
    code = b"".join(path.read_bytes() for path in ROOT.glob(SOURCES[name]))
    words = sorted(set(re.findall(rb'"([^"\\\s]{2,40})"', code)))
    entries = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
    return "".join(f'"{entry}"\n' for entry in entries)
