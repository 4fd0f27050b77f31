"""Writes data/templates.json: what jinja2 makes of data/jinja_cases.txt, and a CRC-32 of what it
makes of published chat templates on our own conversations. Null stands for an error.

    python tests/text/make_template_data.py MODEL_FILES_FOLDER SMOLLM2_FOLDER
"""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _compile_jinja_template

DATA = Path(__file__).parent / "data"

VARIABLES = {
    "n": 3,
    "text": "  héllo wörld🙂 \n",
    "numbers": [3, 1, 2],
    "user": {"name": "Zoë", "age": 30, "tags": ["a", "b"]},
    "people": [{"name": "Al", "age": 30, "pet": {"kind": "cat"}}, {"name": "Bo", "age": 20}],
    "schema": {"type": "array", "items": "string"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_train",
            "description": 'Trains to a "town" <soon>',
            "parameters": {"type": "object", "properties": {"to": {"type": "string"}}},
        },
    }
]


def message(role: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def conversations() -> list[list[dict[str, Any]]]:
    question = message("user", " Trains to 北京?\n")
    result = [
        [question],
        [message("system", "Be brief."), message("system", "Be kind."), question],
        [question, message("assistant", "<think>\nHm.\n</think>\n\nTwo."), question],
        [question, message("assistant", "Two", reasoning_content="Hm.", prefix=True)],
        [message("user", [{"type": "text", "text": "Hi"}, {"type": "image"}], name="guest")],
    ]
    arguments = {"to": "北京", "via": ["a", 1.5, None], "fast": True}
    for form in (arguments, json.dumps(arguments)):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": form}}
        for content in (None, "Looking."):
            calling = message("assistant", content, tool_calls=[call, call], reasoning_content="R")
            loop = [question, calling, message("tool", "at 9"), message("tool", "at 10")]
            result += [loop, [*loop, message("assistant", "Nine or ten."), question]]
    return result


def settings() -> list[dict[str, Any]]:
    return [
        {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "tools": tools,
            "add_generation_prompt": generate,
            **thinking,
        }
        for tools, generate in ((None, True), (TOOLS, True), (TOOLS, False))
        for thinking in ({}, {"thinking": True}, {"enable_thinking": False})
    ]


def render(template: jinja2.Template, variables: dict[str, Any]) -> str | None:
    try:
        return str(template.render(variables))
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError):
        return None


def lenient_environment() -> jinja2.Environment:
    """transformers' environment with what llama.cpp's templates need: from_json, and no sandbox."""
    strict = _compile_jinja_template("").environment
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters.update(strict.filters, from_json=json.loads)
    environment.globals.update(strict.globals)
    return environment


def read_template(path: Path) -> str | None:
    text = path.read_text("utf-8")
    source: str | None = text if path.suffix == ".jinja" else json.loads(text).get("chat_template")
    return source


def checksums(source: str) -> list[int | None]:
    template = lenient_environment().from_string(source)
    outputs = [
        render(template, {"messages": messages, **setting})
        for messages in conversations()
        for setting in settings()
    ]
    return [None if output is None else zlib.crc32(output.encode()) for output in outputs]


def prompt_after_calls(source: str) -> int | None:
    """A CRC-32 of the prompt for two calls in a message that has no text, or None if the template
    does not show them. SGLang and vLLM give the template "" for null or absent content, and the
    arguments as an object; DeepSeek's own templates take only a string."""
    template = lenient_environment().from_string(source)
    for arguments in ({"to": "北京"}, '{"to": "北京"}'):
        calls = [
            {"id": name, "function": {"name": name, "arguments": arguments}, "type": "function"}
            for name in ("first_call", "second_call")
        ]
        results = [message("tool", "at 9"), message("tool", "")]
        messages = [message("user", "Hi"), message("assistant", "", tool_calls=calls), *results]
        prompt = render(template, settings()[0] | {"messages": messages})
        if prompt and "second_call" in prompt:
            return zlib.crc32(prompt.encode())
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_files", type=Path)
    parser.add_argument("small_model", type=Path)
    args = parser.parse_args()

    lines = (DATA / "jinja_cases.txt").read_text("utf-8").splitlines()
    cases = [line.replace("⏎", "\n") for line in lines if line and not line.startswith("#")]
    paths = [*args.model_files.glob("*/*.jinja"), *args.model_files.glob("*/tokenizer_config.json")]
    expected = {
        "variables": VARIABLES,
        "cases": {case: render(_compile_jinja_template(case), VARIABLES) for case in cases},
        "conversations": conversations(),
        "settings": settings(),
        "published": {
            path.relative_to(args.model_files).as_posix(): checksums(source)
            for path in sorted(paths)
            if (source := read_template(path))
        },
        "after_calls": {
            path.relative_to(args.model_files).as_posix(): prompt_after_calls(source)
            for path in sorted(paths)
            if (source := read_template(path))
        },
        "smollm2": checksums(read_template(args.small_model / "tokenizer_config.json") or ""),
    }
    (DATA / "templates.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
