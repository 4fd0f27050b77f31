"""Writes data/tokenizers/kimi: a small tiktoken.model, and what `tiktoken` makes of seeded strings
with it. Also data/kimi_tools.json: what Moonshot's own code makes of some tools.

    python tests/text/make_kimi_data.py PATH/tool_declaration_ts.py

That file comes with Kimi-K2.5.
"""

import argparse
import base64
import json
import re
import runpy
import struct
import zlib
from pathlib import Path
from typing import Any

import tiktoken
from make_tokenizer_data import BLOCK_SIZE, DATA, seeded_string, train, write_json
from tiktoken.load import load_tiktoken_bpe
from tokenizers import pre_tokenizers

BLOCKS = 100
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 22: "<think>"}

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Each is a unit and how often it is repeated. All but the last two pass a limit of Kimi's.
LONG_TEXTS = [("the", 20_000), (" ", 60_001), ("A", 30_000), ("tokens é ", 50_000), ("世", 999)]
LONG_TEXTS += [("x<|reserved_token_1005|>", 2)]


def of_type(kind: Any, **keywords: Any) -> dict[str, Any]:
    return {"type": kind, **keywords}


def object_of(**properties: Any) -> dict[str, Any]:
    return of_type("object", properties=properties)


POINT = object_of(y=of_type("number"), x=of_type("number")) | {"description": "A place"}
PARAMETERS = [
    {},
    object_of(
        to=of_type("string", description="Where,\n\nexactly", minLength=1, pattern="^é"),
        Zone=of_type("integer", minimum=-1.5, maximum=9, default=3),
        fast=of_type("boolean", default=True),
        kind=of_type("string", enum=["a", "b"], default="é", maxLength=3),
        level={"enum": [1, None, False]},
        either=of_type(["integer", "null", "object", "array"], default={"b": [1], "a": None}),
        anything=True,
        nothing=False,
        free={},
    )
    | {"required": ["to", "kind"], "additionalProperties": False},
    object_of(
        stops=of_type("array", items=POINT, minItems=1),
        bare=of_type("array"),
        names=of_type("array", items=of_type("string")),
        labels=of_type("object", additionalProperties=of_type("string")),
        open=of_type("object", additionalProperties=True),
        some={"anyOf": [POINT, of_type("null")], "description": "Or none"},
    ),
    object_of(at={"$ref": "#/$defs/Point"}, next={"$ref": "#"})
    | {"$defs": {"Point": POINT, "Mode": {"enum": ["x"]}}, "required": ["next"]},
    object_of(odd={"oneOf": [POINT]}),
    object_of(lost={"$ref": "#/$defs/Absent"}),
    # A definition inside a property is known from there on, in the order of the names.
    object_of(b={"$ref": "#/$defs/Point"}, a=of_type("object") | {"$defs": {"Point": POINT}}),
    object_of(a={"$ref": "#/$defs/Point"}, b=of_type("object") | {"$defs": {"Point": POINT}}),
    object_of(a={"$ref": "#/definitions/Point"}) | {"definitions": {"Point": POINT}},
    object_of(a=of_type(["null", "integer"], enum=[1, True, None]), b={"enum": [{"z": 1, "a": 2}]}),
    object_of(a=of_type("string", enum=["1", 2])),
    object_of(a=of_type(["string", "integer"], enum=["1", 2])),
    object_of(a=of_type(["string", "float"])),
    object_of(a=of_type("array", items=[POINT, POINT])),
    object_of(a=None),
    POINT | {"required": None},
]


def write_model(folder: Path) -> None:
    """Trained on unsplit text, as make_tokenizer_data.py explains."""
    printable = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    vocabulary = train([seeded_string(seed) for seed in range(4000)])["vocab"]
    lines = [
        f"{base64.b64encode(bytes(alphabet[c] for c in spelling)).decode()} {rank}\n"
        for spelling, rank in vocabulary.items()
    ]
    added = {
        len(lines) + place: {"content": text, "special": place < 10}
        for place, text in NAMED.items()
    }
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    write_json(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})
    (folder / "tiktoken.model").write_text("".join(lines))


def kimi_parts(text: str) -> list[str]:
    """Kimi cuts every 400,000 characters, and a run of spaces or of the rest every 25,000."""
    parts = []
    for begin in range(0, len(text), 400_000):
        piece = text[begin : begin + 400_000]
        runs = re.finditer(r"\s+|\S+", piece)
        cuts = [0, *(cut for run in runs for cut in range(run.start(), run.end(), 25_000)[1:])]
        parts += [piece[a:b] for a, b in zip(cuts, [*cuts[1:], len(piece)], strict=True)]
    return parts


def write_checksums(folder: Path) -> None:
    ranks = load_tiktoken_bpe(str(folder / "tiktoken.model"))
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    special = {
        added.get(str(id_), {"content": f"<|reserved_token_{id_}|>"})["content"]: id_
        for id_ in range(len(ranks), len(ranks) + 256)
    }
    encoding = tiktoken.Encoding(
        "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
    )

    def checksum(texts: list[str]) -> int:
        parts = [part for text in texts for part in kimi_parts(text)]
        ids = [id_ for part in parts for id_ in encoding.encode(part, allowed_special="all")]
        return zlib.crc32(struct.pack(f"<{len(ids)}i", *ids))

    strings = [seeded_string(seed) for seed in range(BLOCKS * BLOCK_SIZE)]
    blocks = [strings[i : i + BLOCK_SIZE] for i in range(0, len(strings), BLOCK_SIZE)]
    han = tiktoken.Encoding("han", pat_str=r"\p{Han}", mergeable_ranks=ranks, special_tokens={})
    everything = "".join(chr(code) for code in range(0x40000) if not 0xD800 <= code < 0xE000)
    expected = {
        "blocks": [checksum(block) for block in blocks],
        "long_texts": [[unit, count, checksum([unit * count])] for unit, count in LONG_TEXTS],
        "han": zlib.crc32(han.decode_bytes(han.encode(everything))),
    }
    write_json(folder / "expected.json", expected)


def write_tools(source: Path) -> None:
    declare = runpy.run_path(str(source))["encode_tools_to_typescript_style"]
    functions = [{"name": f"f{i}", "parameters": schema} for i, schema in enumerate(PARAMETERS)]
    functions[1]["description"] = "Finds a train.\nQuickly."
    cases = []
    for chosen in [functions[:2], *([function] for function in functions[2:])]:
        tools = [{"type": "function", "function": function} for function in chosen]
        # Kimi's tokenizer class sorts the keys, and leaves the template to show them as JSON if
        # the conversion raises anything.
        try:
            text = declare(json.loads(json.dumps(tools, sort_keys=True)))
        except (KeyError, TypeError, ValueError):
            text = "JSON " + json.dumps(tools, sort_keys=True, ensure_ascii=False)
        cases.append({"tools": tools, "text": text})
    write_json(DATA.parent / "kimi_tools.json", cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("declarations", type=Path)
    write_tools(parser.parse_args().declarations)
    write_model(DATA / "kimi")
    write_checksums(DATA / "kimi")


if __name__ == "__main__":
    main()
