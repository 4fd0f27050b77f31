"""Builds the fuzz targets and runs them side by side, each for the same processor time.

    python3 tests/fuzz/run.py [--seconds 300] [NAME...]

It needs clang-22 and libclang-rt-22-dev. Corpora, logs and findings stay in build-fuzz/fuzz.
"""

import argparse
import json
import re
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from os import sysconf
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build-fuzz"
TEXT_DATA = ROOT / "tests/text/data"

# The string literals of these sources make a target's dictionary.
SOURCES = {
    "jinja": "src/text/jinja/*",
    "reply": "src/text/reply/*",
    "requests": "src/api/**/*.cc",
    "safetensors": "src/model/safetensors.cc",
    "tokenizer": "src/text/bpe/*",
}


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


SEEDS = {
    "jinja": jinja_seeds,
    "reply": reply_seeds,
    "requests": requests_seeds,
    "safetensors": safetensors_seeds,
    "tokenizer": tokenizer_seeds,
}


def start(name: str) -> subprocess.Popen[bytes]:
    folder = BUILD / "fuzz" / name
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    flags = [f"-artifact_prefix={folder}/", "-max_len=4096", "-timeout=600", "-print_final_stats=1"]
    if name in SEEDS:
        for number, seed in enumerate(SEEDS[name]()):
            (corpus / f"seed-{number}").write_bytes(seed)
        code = b"".join(path.read_bytes() for path in ROOT.glob(SOURCES[name]))
        words = sorted(set(re.findall(rb'"([^"\\\s]{2,40})"', code)))
        entries = ("".join(f"\\x{byte:02x}" for byte in word) for word in words)
        (folder / "dictionary").write_text("".join(f'"{entry}"\n' for entry in entries))
        flags.append(f"-dict={folder}/dictionary")
    with (folder / "log").open("wb") as log:
        return subprocess.Popen([BUILD / f"{name}_fuzz", *flags, corpus], cwd=ROOT, stderr=log)


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / sysconf("SC_CLK_TCK")


def main() -> int:
    known = [path.stem.removesuffix("_fuzz") for path in ROOT.glob("tests/fuzz/*_fuzz.cc")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("names", nargs="*", default=sorted(known))
    arguments = parser.parse_args()
    targets = [f"{name}_fuzz" for name in arguments.names]
    subprocess.run(["cmake", "--preset", "fuzz", "--log-level=NOTICE"], cwd=ROOT, check=True)
    subprocess.run(["cmake", "--build", BUILD, "--target", *targets], check=True)

    running = {name: start(name) for name in arguments.names}
    failures = 0
    while running:
        time.sleep(1)
        for name, process in list(running.items()):
            log = BUILD / "fuzz" / name / "log"
            if process.poll() is not None:
                failures += 1
                print(f"{name}: FAILED, see {log}", flush=True)
            elif processor_seconds(process.pid) >= arguments.seconds:
                process.send_signal(signal.SIGINT)
                process.wait()
                runs = re.findall(r"number_of_executed_units: (\d+)", log.read_text("latin-1"))
                print(f"{name}: no finding in {runs[-1]} runs", flush=True)
            else:
                continue
            del running[name]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
